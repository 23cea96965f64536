"""The unified network, and its frozen encoders."""
