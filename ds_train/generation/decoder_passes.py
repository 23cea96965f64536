"""What a decoding asks of a `Decoder`, and the pack that serves many such requests at once."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.generation.kv_cache import CachedAttention, Continuation, KVCache
from ds_train.nn.decoder import Pack, joined
from ds_train.nn.execution.transfer import to_device


class TokenRequest(NamedTuple):
    """Its reply is the logits, and the cache with the tokens that are kept."""

    cache: KVCache
    ids: np.ndarray
    rows: np.ndarray
    """Of `ids`: those whose logits are wanted."""
    block_size: int | None
    kept: int
    pixels: Any = None
    """Of the images that `ids` has placeholders for."""
    patches: int = 0
    """That a vision tower makes of them."""

    @property
    def tokens(self) -> int:
        return self.cache.length + len(self.ids) + self.patches


def serve_tokens(
    predict: Callable[[Pack], Tensor], requests: Sequence[TokenRequest], device: torch.device
) -> list[tuple[Tensor, KVCache]]:
    attention = CachedAttention(
        [Continuation(r.cache, len(r.ids), r.block_size, r.kept, r.kept) for r in requests], device
    )
    starts = itertools.accumulate((len(each.ids) for each in requests), initial=0)
    pack = Pack(
        joined([each.ids for each in requests]),
        joined([each.cache.position + np.arange(len(each.ids)) for each in requests]),
        attention,
        joined([start + each.rows for each, start in zip(requests, starts, strict=False)]),
    )
    logits = predict(to_device(pack, device)).split([len(each.rows) for each in requests])
    return list(zip(logits, attention.caches, strict=True))
