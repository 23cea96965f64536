"""What each training stage does to a small model."""
