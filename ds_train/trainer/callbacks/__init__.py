"""A run's periodic work. `commands/train/callbacks.py` lists these in their order."""
