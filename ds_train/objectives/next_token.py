"""Next-token prediction: each position is scored on the token that follows it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ds_train.data.records.conversations import Tokens
from ds_train.nn.attention.patterns import Segments
from ds_train.nn.decoder import Pack, joined


def causal_pack(sequences: Sequence[Tokens]) -> Pack:
    """No sequence's first token may be supervised."""
    lengths = [len(tokens.ids) for tokens in sequences]
    ids = joined([tokens.ids for tokens in sequences])
    targets = joined([tokens.supervised for tokens in sequences]).nonzero()[:, 0]
    positions = joined([np.arange(length) for length in lengths])
    return Pack(ids, positions, Segments.of(lengths, causal=True), targets - 1, ids[targets])


def sums_by_sample(values: Tensor, counts: Tensor, sample_of_row: Tensor, size: int) -> Tensor:
    """[rows] each -> [2, samples], as `Losses.per_sample` has them."""
    rows = torch.stack([values, counts.to(values.dtype)])
    return values.new_zeros(2, size).index_add(1, sample_of_row, rows)
