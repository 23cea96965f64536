"""`ds-train sample` and `ds-train eval`, which run trained weights without DeepSpeed."""
