"""`ds-train check`: what a recipe would do, found out without weights."""
