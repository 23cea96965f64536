"""Moves many tensors in one collective, by a few kernels for each tensor.

DeepSpeed's own code slices each tensor once for every rank, in Python, which at 512 ranks takes
longer than the GPU's work. The buffers are laid out as its are: by rank, and then by tensor.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def interleave(tensors: Sequence[Tensor], ranks: int) -> Tensor:
    """[ranks, the tensors' partitions], with zeros where a tensor is too short."""
    if len(tensors) == 1 and not tensors[0].numel() % ranks:
        return tensors[0].view(ranks, -1)
    partitions = []
    for tensor in tensors:
        flat, padding = tensor.view(-1), -tensor.numel() % ranks
        flat = torch.cat([flat, flat.new_zeros(padding)]) if padding else flat
        partitions.append(flat.view(ranks, -1))
    return torch.cat(partitions, dim=1)


def own_partitions(row: Tensor, sizes: Sequence[int], rank: int, ranks: int) -> list[Tensor]:
    """From one rank's row of that buffer, without the padding."""
    padded = [math.ceil(size / ranks) for size in sizes]
    pairs = zip(row.split(padded), sizes, strict=True)
    return [each[: max(size - rank * len(each), 0)] for each, size in pairs]


def deinterleave(buffer: Tensor, partitions: Sequence[int], sizes: Sequence[int]) -> list[Tensor]:
    """Each is flat, and has memory of its own, so that it can be freed alone."""
    pairs = zip(buffer.split(list(partitions), dim=1), sizes, strict=True)
    layout = torch.contiguous_format
    return [each.clone(memory_format=layout).view(-1)[:size] for each, size in pairs]
