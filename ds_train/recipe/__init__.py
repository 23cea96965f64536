"""Recipes: their schema, their YAML, and the ZeRO config that goes with each. Imports no torch."""
