"""Small datasets that are drawn on first use."""
