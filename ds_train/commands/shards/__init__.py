"""`ds-train shards`: users' files, packed as WebDataset shards."""
