"""The training loop and what it stands on. It knows the family interface, and no family."""
