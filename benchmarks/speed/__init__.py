"""Throughput against plain PyTorch baselines. docs/speed.md describes the cases."""
