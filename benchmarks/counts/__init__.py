"""Kernels, memory traffic and matmul work of the GPU path, counted without a GPU."""
