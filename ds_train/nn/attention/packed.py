"""Attention over sequences packed end to end, in which no token sees another sequence."""

import torch.nn.functional as F
from torch import Tensor

from ds_train.nn.attention.flex import block_sparse_attention
from ds_train.nn.attention.patterns import Segments, Visibility
from ds_train.nn.attention.sdpa import sdpa_attention, with_heads


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, pattern: Segments | Visibility
) -> Tensor:
    """[tokens, heads, dim] for the query and the result; keys and values may have fewer heads."""
    if len(pattern.boundaries) == 1:
        # An empty pack still passes gradients to all three projections: under ZeRO, a parameter
        # that gets none on one rank leaves the other ranks waiting.
        return query + key.sum() + value.sum()
    if pattern.blocks is not None:
        output = block_sparse_attention(query, key, value, pattern.blocks)
        if output is not None:
            return output
    if isinstance(pattern, Segments) and pattern.uses_flash:
        return flash_attention(query, key, value, pattern)
    return sdpa_attention(query, key, value, pattern)


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    heads, dim = query.shape[1:]
    # varlen_attn shares key heads only in newer releases of torch.
    key, value = (with_heads(x, heads) for x in (key, value))
    if padding := -dim % 8:  # the kernels take multiples of 8, and scale by the padded size
        query = query * ((dim + padding) / dim) ** 0.5
        query, key, value = (F.pad(x, (0, padding)) for x in (query, key, value))
    boundaries, longest = segments.boundaries, segments.longest
    window = (-1, 0 if segments.causal else -1)
    # Under a compiler, the kernel's output is assumed to have the strides of its query.
    query, key, value = (x.contiguous() for x in (query, key, value))
    output = varlen_attn(
        query, key, value, boundaries, boundaries, longest, longest, window_size=window
    )
    assert isinstance(output, Tensor)
    return output[..., :dim]
