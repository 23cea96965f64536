"""Plain sequences, packed end to end."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.nn.attention.backend import kernels
from ds_train.nn.attention.flex import Blocks


class Segments(NamedTuple):
    """Where the sequences lie in a pack. Built on the host, so attention never reads the device."""

    runs: Sequence[tuple[int, int]]
    """(count, length) of each stretch of equally long sequences."""
    boundaries: Tensor
    """[sequences + 1], int32."""
    longest: int
    causal: bool
    """Whether a token sees only itself and what precedes it."""
    blocks: Blocks | None

    @classmethod
    def of(cls, lengths: Sequence[int], causal: bool = False) -> "Segments":
        """Put equal lengths side by side: without flash kernels, each stretch is one call."""
        lengths = [length for length in lengths if length]
        runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
        edges = np.array([0, *itertools.accumulate(lengths)], np.int32)
        blocks = Blocks.of(_spans(edges, causal)) if kernels.plain == "flex" else None
        return cls(runs, torch.from_numpy(edges), max(lengths, default=0), causal, blocks)


def _spans(edges: np.ndarray, causal: bool) -> np.ndarray:
    spans, lengths = np.zeros((edges[-1], 4), np.int64), np.diff(edges)
    spans[:, 0] = edges[:-1].repeat(lengths)
    spans[:, 1] = np.arange(1, len(spans) + 1) if causal else edges[1:].repeat(lengths)
    return spans
