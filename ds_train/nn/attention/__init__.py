"""Packed attention, its visibility patterns and its kernels."""
