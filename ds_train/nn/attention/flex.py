"""Block-sparse attention on `flex_attention`, for any pattern of two runs of keys per token.

The loader works out which blocks matter. They arrive as tensors, so one kernel serves every pack.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

BLOCK = 128
_MIN_BLOCKS = 2  # with one, the compiler would make a kernel for that size alone
_MIN_HEAD_DIM = 16


class BlockList(NamedTuple):
    """For each block, those that it meets."""

    counts: Tensor  # [1, 1, blocks]
    indices: Tensor  # [1, 1, blocks, blocks], the counted ones first

    @classmethod
    def of(cls, meets: np.ndarray) -> "BlockList":
        arrays = meets.sum(axis=1), np.argsort(~meets, axis=1, kind="stable")
        return cls(*(torch.from_numpy(np.ascontiguousarray(a[None, None], "i4")) for a in arrays))


class Blocks(NamedTuple):
    """A pack, padded to whole blocks. A pair of blocks that is wholly visible needs no mask."""

    edges: Sequence[Tensor]
    """Four of [padded tokens]: the start and stop of each token's two runs."""
    partial_keys: BlockList
    whole_keys: BlockList
    partial_queries: BlockList
    whole_queries: BlockList

    @classmethod
    def of(cls, spans: np.ndarray) -> "Blocks":
        """[tokens, 4], counted from the start of the pack."""
        count = max(-(-len(spans) // BLOCK), _MIN_BLOCKS)
        padding = np.arange(len(spans), count * BLOCK)[:, None] + [0, 1, 0, 0]  # sees itself
        spans = np.concatenate([spans, padding])
        starts, stops = spans[:, 0::2], spans[:, 1::2]
        touched = _times_covered(starts // BLOCK, -(-stops // BLOCK) * (stops > starts), count)
        whole = np.zeros((count, count), bool)
        for run in (slice(0, 1), slice(1, 2)):
            inside = -(-starts[:, run] // BLOCK), stops[:, run] // BLOCK
            whole |= _times_covered(*inside, count) == BLOCK
        partial = (touched > 0) & ~whole
        edges = tuple(torch.from_numpy(np.array(column, np.int32)) for column in spans.T)
        return cls(edges, *map(BlockList.of, (partial, whole, partial.T, whole.T)))

    def mask(self) -> BlockMask:
        first_start, first_stop, second_start, second_stop = self.edges

        def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            in_first = (first_start[query] <= key) & (key < first_stop[query])
            return in_first | ((second_start[query] <= key) & (key < second_stop[query]))

        length = self.partial_keys.counts.shape[2] * BLOCK
        return BlockMask(
            seq_lengths=(length, length),
            kv_num_blocks=self.partial_keys.counts,
            kv_indices=self.partial_keys.indices,
            full_kv_num_blocks=self.whole_keys.counts,
            full_kv_indices=self.whole_keys.indices,
            q_num_blocks=self.partial_queries.counts,
            q_indices=self.partial_queries.indices,
            full_q_num_blocks=self.whole_queries.counts,
            full_q_indices=self.whole_queries.indices,
            BLOCK_SIZE=(BLOCK, BLOCK),
            mask_mod=is_visible,
        )


def _times_covered(starts: np.ndarray, stops: np.ndarray, count: int) -> np.ndarray:
    """Runs of key blocks, each [tokens, runs] -> [query blocks, key blocks]: how many hold it."""
    tokens, _ = is_real = np.nonzero(starts < stops)
    rows, size = tokens // BLOCK * (count + 1), count * (count + 1)
    opened, closed = (np.bincount(rows + at[is_real], minlength=size) for at in (starts, stops))
    return (opened - closed).reshape(count, count + 1).cumsum(axis=1)[:, :count]


def block_sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, blocks: Blocks
) -> Tensor | None:
    """[tokens, heads, dim], or None if its kernel cannot be compiled.

    Outside a compiler, `flex_attention` would score every pair.
    """
    if torch.compiler.is_compiling():
        return _attend(query, key, value, blocks)
    for x in (query, key, value):
        torch._dynamo.mark_static(x, [1, 2])
    return _compiled()(query, key, value, blocks)


def _attend(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks) -> Tensor:
    mask, (tokens, heads, dim) = blocks.mask(), query.shape
    length, _ = mask.seq_lengths
    q, k, v = (
        F.pad(x.transpose(0, 1)[None], (0, max(_MIN_HEAD_DIM - dim, 0), 0, length - len(x)))
        for x in (query, key, value)
    )
    scale = dim**-0.5
    output = flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=heads != k.shape[1])
    assert isinstance(output, Tensor)
    return output[0].transpose(0, 1)[:tokens, :, :dim]


@cache
def _compiled() -> Callable[..., Any]:
    from ds_train.nn.execution.compiling import Compiler

    return Compiler().compile(_attend, eager=lambda *_: None)
