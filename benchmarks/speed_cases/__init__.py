"""The cases of benchmarks/speed.py, and their baselines. docs/speed.md describes them."""
