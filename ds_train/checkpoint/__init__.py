"""Weights on disk: our checkpoints and their migrations, adapters, and published models."""
