"""Packed attention on PyTorch's SDPA, in calls that cover only the visible parts. Any device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.nn.attention.patterns import Run, Segments, Visibility, is_visible


def sdpa_attention(
    query: Tensor, key: Tensor, value: Tensor, pattern: Segments | Visibility
) -> Tensor:
    if torch.compiler.is_compiling():
        if isinstance(pattern, Visibility):
            return _opaque(query, key, value, pattern.boundaries, pattern.spans, False)
        return _opaque(query, key, value, pattern.boundaries, None, pattern.causal)
    if isinstance(pattern, Visibility):
        return tiled_attention(query, key, value, pattern)
    sizes = [count * length for count, length in pattern.runs]
    parts = zip(query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
    outputs = []
    for run, part in zip(pattern.runs, parts, strict=True):
        q, k, v = (x.unflatten(0, run) for x in part)
        outputs.append(attend(q, k, v, causal=pattern.causal))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> Tensor:
    """Each tile of queries meets only the keys that some of them see."""
    sizes = [group.length for group in visibility.groups]
    if not query.is_cpu:  # once, or each tile would keep its own copy for the backward pass
        key, value = (with_heads(x, query.shape[1]) for x in (key, value))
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
    if not query.is_cpu:  # with shared key heads, CUDA falls back to a kernel of quadratic memory
        key, value = (with_heads(x, query.shape[2]) for x in (key, value))
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    is_shared = q.shape[1] != k.shape[1]
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=is_shared)
    return output.transpose(1, 2).flatten(0, 1)


def with_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[-2] == heads else x.repeat_interleave(heads // x.shape[-2], dim=-2)


# The calls above differ from pack to pack, so a compiler must not look inside. As one operation
# they take tensors alone: each call reads the pattern back, and the backward pass attends again.


@torch.library.custom_op("ds_train::attention", mutates_args=())
def _opaque(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: Tensor,
    spans: Tensor | None,
    causal: bool,
) -> Tensor:
    return sdpa_attention(query, key, value, _pattern(boundaries, spans, causal)).contiguous()


@torch.library.custom_op("ds_train::attention_backward", mutates_args=())
def _opaque_backward(
    of_output: Tensor, inputs: list[Tensor], boundaries: Tensor, spans: Tensor | None, causal: bool
) -> list[Tensor]:
    function = partial(sdpa_attention, pattern=_pattern(boundaries, spans, causal))
    return [each.contiguous() for each in torch.func.vjp(function, *inputs)[1](of_output)]


def _pattern(boundaries: Tensor, spans: Tensor | None, causal: bool) -> Segments | Visibility:
    lengths = boundaries.diff().tolist()
    if spans is None:
        return Segments.of(lengths, causal)
    tables = [table.numpy() for table in spans.cpu().split(lengths)]
    return Visibility.of_groups(tables)._replace(spans=spans)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.causal = inputs[-1]


def _backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, boundaries, spans = ctx.saved_tensors
    return *_opaque_backward(of_output, inputs, boundaries, spans, ctx.causal), None, None, None


_opaque.register_autograd(_backward, setup_context=_keep)
_opaque.register_fake(lambda query, *_: query.new_empty(query.shape))
_opaque_backward.register_fake(lambda _, inputs, *__: [x.new_empty(x.shape) for x in inputs])
