"""Folders of images, and the lists of a META file."""
