"""The frozen encoders that the families share, and the cache of their outputs."""
