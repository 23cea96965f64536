"""From files to micro-batches: sources, index, plan, loader."""
