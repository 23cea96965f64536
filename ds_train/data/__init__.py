"""From tar shards to micro-batches: sources, index, plan, loader."""
