"""Training objectives, apart from any architecture."""
