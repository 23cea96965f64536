"""Peak memory, and the estimate of it."""
