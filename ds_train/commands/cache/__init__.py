"""`ds-train cache`: the frozen encoders' outputs, stored as shards."""
