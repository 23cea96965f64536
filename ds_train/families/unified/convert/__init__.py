"""Fills a unified model from published checkpoints, or from separate towers."""
