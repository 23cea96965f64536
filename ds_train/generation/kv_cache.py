"""The KV cache: the keys and values of what a model has read so far."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.nn.attention.sdpa import attend

_SHORT = 64  # new tokens. More are worth a call of their own, which needs no padding
_SPARE = 64  # places, so that the next steps append without copying


@dataclass(eq=False)
class _Store:
    """The memory of some caches, each of which is the start of one of its rows."""

    capacity: int
    taken: list[int]
    """Of each row. No cache reaches beyond it."""
    layers: list[Tensor] = field(default_factory=list)  # each [2, rows, capacity, heads, head size]


class KVCache(NamedTuple):
    """It never changes, so several continuations can share it."""

    length: int = 0
    position: int = 0
    """Of the next token. It is below `length` where an image's tokens share one."""
    store: _Store | None = None
    row: int = 0


class Continuation(NamedTuple):
    """New tokens after a cache."""

    cache: KVCache
    length: int
    block_size: int | None
    """A token sees its own block and all earlier ones: 1 is causal, and None is one block."""
    kept: int
    """How many of them join the cache."""
    advance: int
    """The positions that those take."""


class CachedAttention:
    """For one forward pass over a pack of continuations. Those of like size share a call."""

    def __init__(self, continuations: Sequence[Continuation], device: torch.device) -> None:
        numbers = defaultdict[Hashable, list[int]](list)
        for number, (cache, length, *_) in enumerate(continuations):
            # Within a power of two, padding at most doubles the keys.
            like = length, max(cache.length + length, 128).bit_length()
            numbers[like if length <= _SHORT else number].append(number)
        starts = [0, *itertools.accumulate(each.length for each in continuations)]
        self._groups = [
            _Group([continuations[n] for n in own], [starts[n] for n in own], device)
            for own in numbers.values()
        ]
        pairs = zip(numbers.values(), self._groups, strict=True)
        caches = {n: c for own, group in pairs for n, c in zip(own, group.caches, strict=True)}
        self.caches = [caches[number] for number in range(len(continuations))]
        """After the pass: each continuation's, with the tokens that it keeps."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Of the new tokens, each [tokens, heads, head size]."""
        output, new = torch.zeros_like(query), torch.stack([key, value])
        for group in self._groups:
            rows = group.in_pack
            output[rows.flatten()] = group.attend(layer, query[rows], new[:, rows])
        return output


class _Group:
    """Continuations by equally many tokens, whose caches are padded to the longest."""

    def __init__(
        self, members: Sequence[Continuation], starts: Sequence[int], device: torch.device
    ) -> None:
        self._before = before = [member.cache for member in members]
        count, lengths = members[0].length, [cache.length for cache in before]
        self._longest = max(lengths) + count
        store = before[0].store
        self._appends = (
            store is not None
            and self._longest <= store.capacity
            and lengths == store.taken
            and all(cache.store is store and cache.row == n for n, cache in enumerate(before))
        )
        # An image that is being denoised leaves nothing behind, and lives for one layer at a time.
        self._lasts = self._appends or count <= _SHORT or any(each.kept for each in members)
        self._store = store if store and self._appends else _Store(self._longest + _SPARE, [])
        self._store.taken = [each.cache.length + each.kept for each in members]
        self.caches = before
        if self._lasts:
            self.caches = [
                KVCache(self._store.taken[n], each.cache.position + each.advance, self._store, n)
                for n, each in enumerate(members)
            ]

        places = np.add.outer(lengths, np.arange(count))  # [members, count], in the store
        blocks = np.array([[each.block_size or self._longest] for each in members])
        stops = np.minimum((places // blocks + 1) * blocks, places[:, -1:] + 1)
        self.in_pack, self._places, visible = (
            torch.from_numpy(array).to(device, non_blocking=True)
            for array in (np.add.outer(starts, np.arange(count)), places, stops)
        )
        self._rows = torch.arange(len(members), device=device)[:, None]
        self._mask: Tensor | None = None  # [members, 1, count, longest]
        if stops.min() < self._longest:
            self._mask = torch.arange(self._longest, device=device) < visible[:, None, :, None]

    def attend(self, layer: int, query: Tensor, new: Tensor) -> Tensor:
        """[members, count, heads, head size], and the keys and values as [2, ...] of the same."""
        stored = self._store.layers[layer] if self._appends else self._copied(layer, new)
        stored[:, self._rows, self._places] = new
        keys, values = stored[:, :, : self._longest]
        return attend(query, keys, values, self._mask)

    def _copied(self, layer: int, new: Tensor) -> Tensor:
        stored = new.new_zeros(*new.shape[:2], self._store.capacity, *new.shape[3:])
        for number, (length, _, store, row) in enumerate(self._before):
            if store:
                stored[:, number, :length] = store.layers[layer][:, row, :length]
        if self._lasts:
            self._store.layers.append(stored)
        return stored
