"""Answering, drawing and editing with a trained model."""
