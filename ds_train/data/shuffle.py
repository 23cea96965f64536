"""Each source as an endless, shuffled stream in which any position can be looked up directly."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ds_train.data.dataset import IndexedSource
from ds_train.data.samples import Visit
from ds_train.data.shards import OpenShard, fetch_streamed
from ds_train.errors import UserError

# Keep the uses of (seed, source, epoch) apart.
_SHARD_ORDER, _WINDOW_ORDER, _SAMPLE_DRAWS = 1, 2, 3
_SHARDS_FOR_EACH_AT_FIRST = 50  # so a streamed source fetches a fiftieth before its first step


@dataclass(frozen=True)
class _Place:
    """Of a window: the shards whose samples are shuffled together."""

    epoch: int
    first: int
    """How many shards come before it in its epoch."""
    shards: np.ndarray
    turns: range


class ShuffledStream:
    """Each epoch shuffles the shards, then the samples within each window of shards.

    Only the current window's indexes are in memory.
    """

    def __init__(self, source: IndexedSource, number: int, seed: int, window_shards: int) -> None:
        self._source, self._number, self._entropy = source, number, (seed, number)
        self._window_shards = window_shards
        self._sizes = np.array([shard.num_samples for shard in source.shards])
        self._first_sample = np.cumsum(self._sizes) - self._sizes
        self._num_samples, self._is_streamed = source.num_samples, source.is_streamed
        self._place = _Place(0, 0, np.empty(0), range(0))
        self._order = np.empty((0, 3), np.int64)  # [turns, (shard, position in it, sample)]
        self._opened: Mapping[int, OpenShard] = {}
        self.fetches_ahead = False
        """Only for a process that forks no other, and uses no tokenizer meanwhile."""

    @property
    def first_window(self) -> int:
        """Its number of samples."""
        return len(self._place_of(0).turns)

    def visit(self, turn: int, step: int | None = None) -> Visit:
        if turn not in self._place.turns:
            self._load(self._place_of(turn))
        place, at = self._place, turn - self._place.turns.start
        if self._is_streamed and self.fetches_ahead and at == len(place.turns) // 2:
            self._fetch_meanwhile(self._place_of(place.turns.stop))
        shard, position, sample = self._order[at].tolist()
        entropy = (_SAMPLE_DRAWS, *self._entropy, place.epoch, sample)
        return self._opened[shard].visit(position, self._number, turn, entropy, step)

    def _place_of(self, turn: int) -> _Place:
        epoch, position = divmod(turn, self._num_samples)
        rng = np.random.default_rng((_SHARD_ORDER, *self._entropy, epoch))
        shuffled = rng.permutation(len(self._sizes))
        slot = int(np.searchsorted(np.cumsum(self._sizes[shuffled]), position, side="right"))
        first, size = 0, self._window_shards
        if self._is_streamed and epoch == 0:  # it starts soon, and doubles to its full size
            size = min(max(len(shuffled) // _SHARDS_FOR_EACH_AT_FIRST, 1), size)
        while size < self._window_shards and first + size <= slot:
            first, size = first + size, min(2 * size, self._window_shards)
        first += (slot - first) // size * size
        shards = shuffled[first : first + size]
        start = epoch * self._num_samples + int(self._sizes[shuffled[:first]].sum())
        return _Place(epoch, first, shards, range(start, start + int(self._sizes[shards].sum())))

    def _load(self, place: _Place) -> None:
        sizes = self._sizes[place.shards]
        rows, owners = np.concatenate([np.arange(n) for n in sizes]), place.shards.repeat(sizes)
        order = np.stack([owners, rows, self._first_sample[owners] + rows], axis=1)
        rng = np.random.default_rng((_WINDOW_ORDER, *self._entropy, place.epoch, place.first))
        if self._is_streamed:
            self._fetch(place)
        shards, kept = self._source.shards, self._opened
        self._opened = {n: kept.get(n) or OpenShard(shards[n]) for n in place.shards.tolist()}
        self._place, self._order = place, order[rng.permutation(len(rows))]

    def _fetch(self, place: _Place) -> None:
        with _FETCHING:
            fetch_streamed([self._source.shards[n] for n in place.shards], self._source.builders)

    def _fetch_meanwhile(self, place: _Place) -> None:
        def fetch() -> None:
            with suppress(UserError):  # it is raised again when the window is due
                self._fetch(place)

        threading.Thread(target=fetch, daemon=True).start()


_FETCHING = threading.Lock()  # measuring uses the family's one tokenizer
