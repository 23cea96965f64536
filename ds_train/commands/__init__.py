"""What the `ds-train` commands do."""
