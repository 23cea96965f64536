"""How modules run: compiled, recomputed, and with their inputs copied to the device."""
