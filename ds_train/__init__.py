"""One DeepSpeed ZeRO loop for several model families. docs/architecture.md names what is public."""
