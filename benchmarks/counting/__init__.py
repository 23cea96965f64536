"""The parts of gpu_counts.py."""
