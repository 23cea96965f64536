"""Autoregressive decoding, optionally constrained to a grammar."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_train.generation.batching import Decoding
from ds_train.generation.decoder_passes import TokenRequest
from ds_train.generation.kv_cache import KVCache
from ds_train.generation.sampling import sample_tokens
from ds_train.recipe.family_schema import TextSampleSection

Feed = Callable[[Sequence[int]], Decoding[Tensor]]
"""Runs the tokens that the model has not seen yet. Returns the next one's logits, [1, tokens]."""
Grammar = Callable[[Sequence[int]], np.ndarray | None]
"""The ids that may follow those written so far, or None once they are complete."""


def decode_tokens(
    feed: Feed,
    prompt: Sequence[int],
    end_ids: Collection[int],
    settings: TextSampleSection,
    seed: int,
    grammar: Grammar | None = None,
) -> Decoding[list[int]]:
    """The tokens before the first end token. A grammar sets its own limit on their number."""
    rng, answer = torch.Generator().manual_seed(seed), list[int]()
    while grammar or len(answer) < settings.max_tokens:
        allowed = grammar(answer) if grammar else None
        if grammar and allowed is None:
            break
        logits = yield from feed(answer[-1:] or prompt)
        if allowed is None:
            token = int(sample_tokens(logits, settings, rng)[0])
        else:
            token = int(allowed[int(sample_tokens(logits[:, allowed], settings, rng)[0])])
        if token in end_ids:
            break
        answer.append(token)
    return answer


def causal_feed(pixels: Any = None, patches: int = 0) -> Feed:
    """For a `Decoder`, with a KV cache. The images are those of the first ids that it is fed."""
    cache, images = KVCache(), (pixels, patches)

    def feed(ids: Sequence[int]) -> Decoding[Tensor]:
        nonlocal cache, images
        last = np.array([len(ids) - 1])
        ((logits, cache),) = yield [TokenRequest(cache, np.array(ids), last, 1, len(ids), *images)]
        images = None, 0
        return logits

    return feed
