"""The keys and values of one sequence, kept while it is being written."""

import torch
from torch import Tensor

from ds_train.nn.attention.sdpa import attend


class KeyValueCache:
    """A token sees its own block and all earlier ones. Blocks of one token make that causal."""

    def __init__(self, block_size: int = 1) -> None:
        self._block_size = block_size
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def length(self) -> int:
        return len(self._layers[0][0]) if self._layers else 0

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Adds the new tokens, each [tokens, heads, dim], after those that it holds."""
        if layer in self._layers:
            old_key, old_value = self._layers[layer]
            key, value = torch.cat([old_key, key]), torch.cat([old_value, value])
        self._layers[layer] = key, value
        blocks = torch.arange(len(key), device=key.device) // self._block_size
        return attend(query[None], key[None], value[None], blocks[-len(query) :, None] >= blocks)

    def truncate(self, length: int) -> None:
        self._layers = {n: (k[:length], v[:length]) for n, (k, v) in self._layers.items()}
