"""Sampling: batching, next-token and block decoding, a KV cache, flow solvers and guidance."""
