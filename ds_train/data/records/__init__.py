"""What a sample means: its captions, conversations and images."""
