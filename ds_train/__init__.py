"""One DeepSpeed ZeRO loop for several model families. docs/interface.md names what is public."""
