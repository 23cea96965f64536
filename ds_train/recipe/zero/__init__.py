"""ZeRO JSON configs: their schema, other trainers' spellings, and the merge with a recipe."""
