"""Answering, and generating and editing images, with a trained model."""
