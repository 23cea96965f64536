"""Autoregressive decoding, optionally constrained to a grammar."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from ds_train.generation.kv_cache import CachedAttention, KVCache
from ds_train.generation.sampling import sample_tokens
from ds_train.nn.decoder import Pack
from ds_train.recipe.family_schema import TextSampleSection

Feed = Callable[[Sequence[int]], Tensor]
"""Runs the tokens that the model has not seen yet. Returns the next one's logits, [1, tokens]."""
Grammar = Callable[[Sequence[int]], np.ndarray | None]
"""The ids that may follow those written so far, or None once they are complete."""


def decode_tokens(
    feed: Feed,
    prompt: Sequence[int],
    end_ids: Collection[int],
    settings: TextSampleSection,
    grammar: Grammar | None = None,
) -> list[int]:
    """The tokens before the first end token. A grammar sets its own limit on their number."""
    rng, answer = torch.Generator().manual_seed(settings.seed), list[int]()
    while grammar or len(answer) < settings.max_tokens:
        unseen = answer[-1:] or prompt
        if grammar is None:
            token = int(sample_tokens(feed(unseen), settings, rng)[0])
        elif (allowed := grammar(answer)) is None:
            break
        else:
            token = int(allowed[int(sample_tokens(feed(unseen)[:, allowed], settings, rng)[0])])
        if token in end_ids:
            break
        answer.append(token)
    return answer


def causal_feed(predict: Callable[[Pack], Tensor]) -> Feed:
    """For a `Decoder`, with a KV cache."""
    cache = KVCache()

    def feed(ids: Sequence[int]) -> Tensor:
        nonlocal cache
        attention = CachedAttention([cache], block_size=1)
        positions = cache.position + torch.arange(len(ids))
        logits = predict(
            Pack(torch.tensor(ids), positions, attention, torch.tensor([len(ids) - 1]))
        )
        cache = attention.extended(len(ids))
        return logits

    return feed
