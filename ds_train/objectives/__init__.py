"""Training objectives and their samplers, apart from any architecture."""
