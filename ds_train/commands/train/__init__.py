"""`ds-train train`, and one rank under a launcher."""
