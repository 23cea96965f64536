"""Data that is laid out for kohya's scripts. Each of its subsets becomes a plain source."""
