"""From a sample's files to its segments, and from those to a pack."""
