"""The data path, on messy collections and at scale."""
