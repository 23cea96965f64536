"""Next-token prediction: each position is scored on the token that follows it."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from ds_train.data.records.token_ids import Tokens
from ds_train.nn.attention.kv_cache import KeyValueCache
from ds_train.nn.attention.segments import Segments
from ds_train.nn.decoder import Pack, joined
from ds_train.objectives.tokens import propose
from ds_train.recipe.text_schema import TextSampleSection


def causal_pack(sequences: Sequence[Tokens]) -> Pack:
    """No sequence's first token may be supervised."""
    lengths = [len(tokens.ids) for tokens in sequences]
    ids = joined([tokens.ids for tokens in sequences])
    targets = joined([tokens.supervised for tokens in sequences]).nonzero()[:, 0]
    positions = joined([np.arange(length) for length in lengths])
    return Pack(ids, positions, Segments.of(lengths, causal=True), targets - 1, ids[targets])


def write(
    predict: Callable[[Pack], Tensor],
    prompt: Sequence[int],
    end_ids: Collection[int],
    settings: TextSampleSection,
) -> list[int]:
    """The tokens up to the first end token. Each pass gets only those that are not yet cached."""
    cache, rng = KeyValueCache(), torch.Generator().manual_seed(settings.seed)
    ids, answer = torch.tensor(prompt), list[int]()
    while len(answer) < settings.max_tokens:
        positions = cache.length + torch.arange(len(ids))
        logits = predict(Pack(ids, positions, cache, torch.tensor([len(ids) - 1])))
        ids, _ = propose(logits, settings, rng)
        if int(ids) in end_ids:
            break
        answer.append(int(ids))
    return answer
