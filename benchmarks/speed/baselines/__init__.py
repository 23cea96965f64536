"""What `ds-train train` is timed against."""
