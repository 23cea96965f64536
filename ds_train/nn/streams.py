"""CUDA streams on which copies run beside the computation."""

from functools import cache

import torch


@cache
def copy_stream(device: torch.device, direction: str = "to the device") -> torch.cuda.Stream:
    """One for each direction, so that neither waits for the other."""
    return torch.cuda.Stream(device)
