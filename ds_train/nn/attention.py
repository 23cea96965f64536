"""Attention over sequences packed end to end, in which no token sees another sequence."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.nn.visibility import Run, Visibility, is_visible


class Segments(NamedTuple):
    """Where the sequences lie in a pack. Built on the host, so attention never reads the device."""

    runs: Sequence[tuple[int, int]]
    """(count, length) of each stretch of equally long sequences."""
    boundaries: Tensor
    """[sequences + 1], int32."""
    causal: bool = False
    """Whether a token sees only itself and what precedes it."""

    @classmethod
    def of(cls, lengths: Sequence[int], causal: bool = False) -> "Segments":
        """Put equal lengths side by side: without flash kernels, each stretch is one call."""
        lengths = [length for length in lengths if length]
        runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
        boundaries = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return cls(runs, boundaries, causal)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments | Visibility
) -> Tensor:
    """[tokens, heads, dim] for the query and the result; keys and values may have fewer heads."""
    if not (segments.runs if isinstance(segments, Segments) else segments.groups):
        # An empty pack still passes gradients to all three projections: under ZeRO, a parameter
        # that gets none on one rank leaves the other ranks waiting.
        return query + key.sum() + value.sum()
    if isinstance(segments, Visibility):
        return tiled_attention(query, key, value, segments)
    if _has_flash_kernels(query):
        return flash_attention(query, key, value, segments)
    return sdpa_attention(query, key, value, segments)


def sdpa_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    sizes = [count * length for count, length in segments.runs]
    stretches = zip(query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
    outputs = []
    for run, stretch in zip(segments.runs, stretches, strict=True):
        q, k, v = (x.unflatten(0, run) for x in stretch)
        outputs.append(attend(q, k, v, causal=segments.causal))
    return torch.cat(outputs)


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> Tensor:
    """Each tile of queries meets only the keys that some of them see."""
    sizes = [group.length for group in visibility.groups]
    if query.is_cuda:  # once, or each tile would keep its own copy for the backward pass
        key, value = (_with_heads(x, query.shape[1]) for x in (key, value))
    # Split first: the gradient of each slice below is as large as the tensor that it was cut from.
    parts = (x.split(sizes) for x in (query, key, value, visibility.spans))
    outputs = []
    for group, queries, keys, values, spans in zip(visibility.groups, *parts, strict=True):
        places = torch.arange(group.length, device=query.device)
        lengths = [tile.length for tile in group.tiles]
        tiles = zip(group.tiles, queries.split(lengths), spans.split(lengths), strict=True)
        for tile, q, tile_spans in tiles:
            k, v, seen = (_within(tile.keys, x) for x in (keys, values, places))
            mask = is_visible(tile_spans, seen) if tile.needs_mask else None
            outputs.append(attend(q[None], k[None], v[None], mask))
    return torch.cat(outputs)


def _within(runs: Sequence[Run], rows: Tensor) -> Tensor:
    parts = [rows[start:stop] for start, stop in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts)  # a copy is kept for the backward pass


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """[sequences, length, heads, dim] -> [tokens, heads, dim]."""
    if query.is_cuda:  # with shared key heads, CUDA falls back to a kernel of quadratic memory
        key, value = (_with_heads(x, query.shape[2]) for x in (key, value))
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    is_shared = q.shape[1] != k.shape[1]
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=is_shared)
    return output.transpose(1, 2).flatten(0, 1)


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    heads, dim = query.shape[1:]
    # varlen_attn shares key heads only in newer releases of torch.
    key, value = (_with_heads(x, heads) for x in (key, value))
    if padding := -dim % 8:  # the kernels take multiples of 8, and scale by the padded size
        query = query * ((dim + padding) / dim) ** 0.5
        query, key, value = (F.pad(x, (0, padding)) for x in (query, key, value))
    longest = max(length for _, length in segments.runs)
    boundaries, window = segments.boundaries, (-1, 0 if segments.causal else -1)
    output = varlen_attn(
        query, key, value, boundaries, boundaries, longest, longest, window_size=window
    )
    assert isinstance(output, Tensor)
    return output[..., :dim]


def _with_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[-2] == heads else x.repeat_interleave(heads // x.shape[-2], dim=-2)


def _has_flash_kernels(query: Tensor) -> bool:
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    return query.is_cuda and is_half and torch.cuda.get_device_capability(query.device) >= (8, 0)
