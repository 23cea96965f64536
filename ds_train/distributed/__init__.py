"""The ranks, the DeepSpeed engine on them, and each one's share of its state."""
