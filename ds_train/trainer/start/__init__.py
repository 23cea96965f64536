"""Where a run begins: its checkpoint, verified against the recipe, or its initial weights."""
