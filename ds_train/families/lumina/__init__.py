"""Lumina-Image 2.0: text-to-image flow matching."""
