"""What each token of a pack sees: plain sequences, or two runs of keys as in block diffusion."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.nn.attention.flex import Blocks

TILE = 256  # queries per masked call to the kernel
Run = tuple[int, int]  # start and stop


class Tile(NamedTuple):
    """Neighbouring queries that share a call to the kernel."""

    length: int
    keys: Sequence[Run]
    """Runs that cover what they see. All other keys are never read."""
    needs_mask: bool


class Group(NamedTuple):
    """A long sequence, or several short ones. Nothing in it sees outside it."""

    length: int
    tiles: Sequence[Tile]


class Visibility(NamedTuple):
    """Built on the host, so attention never reads the device."""

    groups: Sequence[Group]
    spans: Tensor
    """[tokens, 4]: the start and stop of each token's two runs, counted from its group's start."""
    boundaries: Tensor
    """[groups + 1]."""
    blocks: Blocks | None = None
    """For flex attention."""

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> "Visibility":
        """Each sequence gives its [length, 4] spans, counted from its own start."""
        return cls.of_groups(list(_grouped(sequences)))

    @classmethod
    def of_groups(cls, tables: Sequence[np.ndarray]) -> "Visibility":
        groups = [Group(len(table), list(_tiles(table))) for table in tables]
        spans = np.concatenate([np.empty((0, 4)), *tables]).astype(np.int32)
        edges = np.cumsum([0, *map(len, tables)])
        return cls(groups, torch.from_numpy(spans), torch.from_numpy(edges))

    def with_blocks(self) -> "Visibility":
        edges = self.boundaries.numpy()
        starts = edges[:-1].repeat(np.diff(edges))[:, None]
        return self._replace(blocks=Blocks.of(self.spans.numpy() + starts))


def is_visible(spans: Tensor, keys: Tensor) -> Tensor:
    """[queries, 4] and [keys] -> [queries, keys]."""
    first_start, first_stop, second_start, second_stop = spans.T[:, :, None]
    in_first = (first_start <= keys) & (keys < first_stop)
    return in_first | ((second_start <= keys) & (keys < second_stop))


def count_pairs(spans: np.ndarray | Tensor) -> int:
    return int((spans[:, 1::2] - spans[:, 0::2]).sum())


def _grouped(sequences: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Short sequences share a call, as a call costs more than the pairs that it would waste."""
    members: list[np.ndarray] = []
    length = 0
    for spans in filter(len, sequences):
        if members and length + len(spans) > TILE // 2:
            yield np.concatenate(members)
            members, length = [], 0
        members.append(spans + length)
        length += len(spans)
    if members:
        yield np.concatenate(members)


def _tiles(spans: np.ndarray) -> Iterator[Tile]:
    """A long run of tokens that all see the same, as an image's do, is one call without a
    mask. Its memory then grows with its tokens alone, and CUDA can use its flash kernel."""
    changes = np.flatnonzero(np.diff(spans, axis=0).any(axis=1)) + 1
    edges = np.concatenate([[0], changes, [len(spans)]])
    is_long = np.diff(edges) >= TILE
    uniform = zip(edges[:-1][is_long].tolist(), edges[1:][is_long].tolist(), strict=True)
    done = 0
    for start, stop in [*uniform, (len(spans), len(spans))]:
        for first in range(done, start, TILE):
            tile = spans[first : min(first + TILE, start)]
            yield Tile(len(tile), _cover(tile), needs_mask=True)
        if start < stop:
            yield Tile(stop - start, _cover(spans[start : start + 1]), needs_mask=False)
        done = stop


def _cover(spans: np.ndarray) -> list[Run]:
    runs = spans.reshape(-1, 2)
    is_seen = np.zeros(runs.max() + 2, np.int64)
    np.add.at(is_seen, runs[:, 0] + 1, 1)
    np.add.at(is_seen, runs[:, 1] + 1, -1)
    edges = iter(np.flatnonzero(np.diff(is_seen.cumsum() > 0)).tolist())
    return list(itertools.zip_longest(edges, edges))


class Segments(NamedTuple):
    """Where the sequences lie in a pack. Built on the host, so attention never reads the device."""

    runs: Sequence[tuple[int, int]]
    """(count, length) of each run of equally long sequences."""
    boundaries: Tensor
    """[sequences + 1], int32."""
    longest: int
    causal: bool
    """Whether a token sees only itself and what precedes it."""
    blocks: Blocks | None = None
    """For flex attention."""
    uses_flash: bool = False

    @classmethod
    def of(cls, lengths: Sequence[int], causal: bool = False) -> "Segments":
        """Put equal lengths side by side: without flash kernels, each run is one call."""
        lengths = [length for length in lengths if length]
        runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths)]
        edges = np.array([0, *itertools.accumulate(lengths)], np.int32)
        return cls(runs, torch.from_numpy(edges), max(lengths, default=0), causal)

    def with_blocks(self) -> "Segments":
        return self._replace(blocks=Blocks.of(_spans(self.boundaries.numpy(), self.causal)))


def _spans(edges: np.ndarray, causal: bool) -> np.ndarray:
    spans, lengths = np.zeros((edges[-1], 4), np.int64), np.diff(edges)
    spans[:, 0] = edges[:-1].repeat(lengths)
    spans[:, 1] = np.arange(1, len(spans) + 1) if causal else edges[1:].repeat(lengths)
    return spans
