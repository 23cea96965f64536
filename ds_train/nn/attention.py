"""Attention over sequences packed end to end, in which each token sees its own sequence."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Segments(NamedTuple):
    """Where the sequences lie in a pack. Built on the host, so attention never reads the device."""

    runs: Sequence[tuple[int, int]]
    """(count, length) of each stretch of equally long sequences."""
    boundaries: Tensor
    """[sequences + 1], int32."""

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Segments":
        """Put equal lengths side by side: without flash kernels, each stretch is one call."""
        lengths = [length for length in lengths if length]
        runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
        return cls(runs, torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32))


def packed_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    """[tokens, heads, dim] for the query and the result; keys and values may have fewer heads."""
    if not segments.runs:
        # An empty pack still passes gradients to all three projections: under ZeRO, a parameter
        # that gets none on one rank leaves the other ranks waiting.
        return query + key.sum() + value.sum()
    if _has_flash_kernels(query):
        return flash_attention(query, key, value, segments)
    return sdpa_attention(query, key, value, segments)


def sdpa_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    sizes = [count * length for count, length in segments.runs]
    stretches = zip(query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
    outputs = []
    for run, stretch in zip(segments.runs, stretches, strict=True):
        # [count, heads, length, dim]
        q, k, v = (x.unflatten(0, run).transpose(1, 2) for x in stretch)
        if q.is_cuda:  # with shared key heads, CUDA falls back to a kernel of quadratic memory
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        output = F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1])
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    heads, dim = query.shape[1:]
    # varlen_attn shares key heads only in newer releases of torch.
    key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
    if padding := -dim % 8:  # the kernels take multiples of 8, and scale by the padded size
        query = query * ((dim + padding) / dim) ** 0.5
        query, key, value = (F.pad(x, (0, padding)) for x in (query, key, value))
    longest = max(length for _, length in segments.runs)
    boundaries = segments.boundaries
    output = varlen_attn(query, key, value, boundaries, boundaries, longest, longest)
    assert isinstance(output, Tensor)
    return output[..., :dim]


def _has_flash_kernels(query: Tensor) -> bool:
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    return query.is_cuda and is_half and torch.cuda.get_device_capability(query.device) >= (8, 0)
