"""Measuring a model, in validation and in `ds-train eval`: its loss, and what it generates."""
