"""Each source as an endless, shuffled stream in which any position can be looked up directly."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ds_train.data.index import ShardIndex, ShardSummary, index_file, summarize_all
from ds_train.data.samples import Visit
from ds_train.data.sources import find_shards
from ds_train.recipe.schema import DataSection

# Keep the three uses of (seed, source, epoch) apart.
_SHARD_ORDER, _WINDOW_ORDER, _SAMPLE_DRAWS = 1, 2, 3


@dataclass(frozen=True)
class IndexedSource:
    path: str
    weight: float
    shards: Sequence[ShardSummary]

    @property
    def num_samples(self) -> int:
        return sum(shard.num_samples for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(shard.digest for shard in self.shards).encode()).hexdigest()


def open_sources(
    data: DataSection,
    processes: int = 1,
    start: float = 0.0,
    announce: Callable[[str], None] = lambda _: None,
) -> list[IndexedSource]:
    is_weighted = any(source.weight for source in data.sources)
    sources = []
    for source in data.sources:
        shards = summarize_all(find_shards(source.path), processes, start, announce)
        weight = (source.weight or 1.0) if is_weighted else sum(s.num_samples for s in shards)
        sources.append(IndexedSource(source.path, weight, shards))
    return sources


class ShuffledStream:
    """Each epoch shuffles the shards, then the samples within each window of shards.

    Only the current window's indexes are in memory.
    """

    def __init__(self, source: IndexedSource, number: int, seed: int, window_shards: int) -> None:
        self._shards = source.shards
        self._entropy = (seed, number)
        self._window_shards = window_shards
        self._sizes = np.array([shard.num_samples for shard in source.shards])
        self._first_sample: list[int] = (np.cumsum(self._sizes) - self._sizes).tolist()
        self._num_samples = source.num_samples
        self._window = range(0)  # the turns that are loaded
        self._order = np.empty((0, 2), np.int64)  # [window samples, (shard, row)]
        self._indexes: dict[int, ShardIndex] = {}

    def __getitem__(self, turn: int) -> Visit:
        if turn not in self._window:
            self._load_window(turn)
        shard, row = self._order[turn - self._window.start].tolist()
        key, members = self._indexes[shard][row]
        epoch, sample = turn // self._num_samples, self._first_sample[shard] + row
        entropy = (_SAMPLE_DRAWS, *self._entropy, epoch, sample)
        return Visit(self._shards[shard].path, key, members, turn, entropy)

    def _load_window(self, turn: int) -> None:
        epoch, position = divmod(turn, self._num_samples)
        rng = np.random.default_rng((_SHARD_ORDER, *self._entropy, epoch))
        shuffled = rng.permutation(len(self._shards))
        slot = int(np.searchsorted(np.cumsum(self._sizes[shuffled]), position, side="right"))
        first = slot - slot % self._window_shards
        shards = shuffled[first : first + self._window_shards]

        sizes = self._sizes[shards]
        rows = np.concatenate([np.arange(size) for size in sizes])
        rng = np.random.default_rng((_WINDOW_ORDER, *self._entropy, epoch, first))
        self._order = np.stack([shards.repeat(sizes), rows], axis=1)[rng.permutation(len(rows))]
        start = epoch * self._num_samples + int(self._sizes[shuffled[:first]].sum())
        self._window = range(start, start + len(rows))
        self._indexes = {
            shard: self._indexes.get(shard) or ShardIndex(index_file(self._shards[shard].path))
            for shard in shards.tolist()
        }
