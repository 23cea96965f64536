"""Whether the families learn, on real data and from real pretrained weights."""
