"""The KV cache: the keys and values of what a model has read so far."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ds_train.nn.attention.sdpa import attend


@dataclass(frozen=True)
class KVCache:
    """It never changes, so several continuations can share it."""

    layers: Sequence[tuple[Tensor, Tensor]] = ()
    """Keys and values, each [tokens, heads, head size]."""
    position: int = 0
    """Of the next token. It is below their number where an image's tokens share one."""

    def prefix(self, length: int) -> "KVCache":
        """Of a sequence in which every token has its own position."""
        return KVCache([(key[:length], value[:length]) for key, value in self.layers], length)


class CachedAttention:
    """For one forward pass over a pack that continues each of some caches by as many tokens."""

    def __init__(self, caches: Sequence[KVCache], block_size: int | None) -> None:
        """A token sees its own block and all earlier ones: 1 is causal, and None is one block."""
        self._caches, self._block_size = caches, block_size
        self._layers: list[tuple[Tensor, Tensor]] = []

    def __call__(self, layer: int, *projected: Tensor) -> Tensor:
        """The new queries, keys and values, each [tokens, heads, head size]."""
        outputs = []
        parts = (rows.chunk(len(self._caches)) for rows in projected)
        for cache, query, key, value in zip(self._caches, *parts, strict=True):
            if cache.layers:
                key, value = map(torch.cat, zip(cache.layers[layer], (key, value), strict=True))
            if len(self._caches) == 1:
                self._layers.append((key, value))
            mask = None
            if self._block_size:
                blocks = torch.arange(len(key), device=key.device) // self._block_size
                mask = blocks[-len(query) :, None] >= blocks
            outputs.append(attend(query[None], key[None], value[None], mask))
        return torch.cat(outputs)

    def extended(self, advance: int) -> KVCache:
        """After the pass: the one cache with the new tokens, which took `advance` positions."""
        (cache,) = self._caches
        return KVCache(self._layers, cache.position + advance)
