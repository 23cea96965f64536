"""Each source as an endless, shuffled stream in which any position can be looked up directly."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ds_train.data.caching import Builders
from ds_train.data.columnar import Ragged, VisitColumns
from ds_train.data.generators import Generators
from ds_train.data.samples import Visit
from ds_train.data.shards import OpenShard, Reader, Shard, open_shards
from ds_train.errors import UserError, without_secrets
from ds_train.hub_names import split_revision
from ds_train.recipe.schema import DataSection, HeldOutSource, Recipe

# Keep the uses of (seed, source, epoch) apart.
_SHARD_ORDER, _WINDOW_ORDER, _SAMPLE_DRAWS, _VALIDATION_DRAWS = 1, 2, 3, 4
_ALONE = Builders()


@dataclass(frozen=True)
class IndexedSource:
    path: str
    weight: float
    shards: Sequence[Shard]
    name: str = ""
    held_out: Sequence[Shard] = ()
    left_out: str = ""
    """How many rows the family's filter left out, and why."""

    @property
    def num_samples(self) -> int:
        return sum(shard.num_samples for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(s.digest_in_use for s in self.shards).encode()).hexdigest()


def open_sources(
    data: DataSection, builders: Builders = _ALONE, measurer: Reader | None = None
) -> list[IndexedSource]:
    is_weighted = any(source.weight for source in data.sources)
    sources = []
    for source, name in zip(data.sources, source_names(data.sources), strict=True):
        (shards, left_out), held_out = _usable_shards(source, builders, measurer), []
        if source.holdout:
            pairs = [shard.divided(source.holdout) for shard in shards]
            shards, held_out = (
                [pair[side] for pair in pairs if pair[side].num_samples] for side in (0, 1)
            )
            if not (shards and held_out):
                share, fix = ("none", "Raise") if shards else ("all", "Lower")
                raise UserError(
                    f"data.sources: a holdout of {source.holdout} takes {share} of the samples of "
                    f"{source.path}. {fix} it."
                )
        weight = (source.weight or 1.0) if is_weighted else sum(s.num_samples for s in shards)
        sources.append(IndexedSource(source.path, weight, shards, name, held_out, left_out))
    return sources


def open_held_out(
    recipe: Recipe,
    training: Sequence[IndexedSource],
    builders: Builders = _ALONE,
    measurer: Reader | None = None,
) -> list[IndexedSource]:
    """What the training sources hold out, then `validation.sources`."""
    own = recipe.validation.sources
    names = source_names([*recipe.data.sources, *own])[len(training) :]
    return [replace(source, shards=source.held_out) for source in training if source.held_out] + [
        IndexedSource(source.path, 1.0, _usable_shards(source, builders, measurer)[0], name)
        for source, name in zip(own, names, strict=True)
    ]


def is_all_cached(sources: Sequence[IndexedSource]) -> bool:
    return all(shard.cache for source in sources for shard in source.shards)


def visits_in_order(sources: Sequence[IndexedSource]) -> Iterator[Visit]:
    """Every sample once, with draws that are the same at every step and under every seed."""
    for number, source in enumerate(sources):
        turns = itertools.count()
        for shard in source.shards:
            opened = OpenShard(shard)
            for position, turn in zip(range(shard.num_samples), turns, strict=False):
                yield opened.visit(position, number, turn, (_VALIDATION_DRAWS, number, turn))


def open_source(source: HeldOutSource, builders: Builders, measurer: Reader | None) -> list[Shard]:
    if not (shards := open_shards(source, builders, measurer)):
        raise UserError(f"data.sources: {source.path} holds no samples.")
    return shards


def _usable_shards(
    source: HeldOutSource, builders: Builders, measurer: Reader | None
) -> tuple[list[Shard], str]:
    shards = open_source(source, builders, measurer)
    if not (measurer and (row_filter := measurer.row_filter(source))):
        return shards, ""
    kept = [shard for shard in (s.filtered(row_filter) for s in shards) if shard.num_samples]
    if not kept:
        raise UserError(f"data.sources: no row of {source.path} has {row_filter.needs}.")
    count = sum(s.num_samples for s in shards) - sum(s.num_samples for s in kept)
    return kept, f"{count:,} more lack {row_filter.needs}" if count else ""


def source_names(sources: Sequence[HeldOutSource]) -> list[str]:
    """For the logs: `data/chat.jsonl` is `chat`, and a second such source is `chat-2`."""
    names: list[str] = []
    for source in sources:
        path, _ = split_revision(without_secrets(source.path))
        parts = re.split("[/:]", re.sub(r"[*?{].*", "", path))
        words = filter(None, (re.sub(r"\W+", "-", p.partition(".")[0]).strip("-_") for p in parts))
        stem = source.name or "-".join(filter(None, [["data", *words][-1], source.split]))
        candidates = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        names.append(next(name for name in candidates if name not in names))
    return names


@dataclass(frozen=True, eq=False)
class Window:
    """The turns that some shards give together, in one epoch."""

    source: int
    turns: range
    order: np.ndarray  # [turns, (shard, position in it, sample of the source)]
    opened: Mapping[int, OpenShard]
    entropy: tuple[int, ...]
    """Of its visits, but for the sample."""

    def visit(self, turn: int) -> Visit:
        shard, position, sample = self.order[turn - self.turns.start].tolist()
        return self.opened[shard].visit(position, self.source, turn, (*self.entropy, sample))

    def columns(self, turns: range, settings: HeldOutSource | None) -> VisitColumns:
        shards, positions, samples = self.order[turns.start - self.turns.start :][: len(turns)].T
        measures, sizes = zip(
            *(self.opened[n].columns(positions[shards == n]) for n in np.unique(shards).tolist()),
            strict=True,
        )
        order = shards.argsort(kind="stable").argsort()
        generators = Generators(self.entropy, samples)
        return VisitColumns(
            Ragged.joined(measures, order), Ragged.joined(sizes, order), generators, settings
        )


class ShuffledStream:
    """Each epoch shuffles the shards, then the samples within each window of shards.

    Only the current window's indexes are in memory.
    """

    def __init__(self, source: IndexedSource, number: int, seed: int, window_shards: int) -> None:
        self._shards = source.shards
        self._number = number
        self._entropy = (seed, number)
        self._window_shards = window_shards
        self._sizes = np.array([shard.num_samples for shard in source.shards])
        self._first_sample = np.cumsum(self._sizes) - self._sizes
        self._num_samples = source.num_samples
        self._window = Window(number, range(0), np.empty((0, 3), np.int64), {}, ())

    def window_at(self, turn: int) -> Window:
        if turn not in self._window.turns:
            self._window = self._load_window(turn)
        return self._window

    def _load_window(self, turn: int) -> Window:
        epoch, position = divmod(turn, self._num_samples)
        rng = np.random.default_rng((_SHARD_ORDER, *self._entropy, epoch))
        shuffled = rng.permutation(len(self._shards))
        slot = int(np.searchsorted(np.cumsum(self._sizes[shuffled]), position, side="right"))
        first = slot - slot % self._window_shards
        shards = shuffled[first : first + self._window_shards]

        sizes = self._sizes[shards]
        rows = np.concatenate([np.arange(size) for size in sizes])
        rng = np.random.default_rng((_WINDOW_ORDER, *self._entropy, epoch, first))
        owners = shards.repeat(sizes)
        order = np.stack([owners, rows, self._first_sample[owners] + rows], axis=1)
        start = epoch * self._num_samples + int(self._sizes[shuffled[:first]].sum())
        kept = self._window.opened
        return Window(
            self._number,
            range(start, start + len(rows)),
            order[rng.permutation(len(rows))],
            {shard: kept.get(shard) or OpenShard(self._shards[shard]) for shard in shards.tolist()},
            (_SAMPLE_DRAWS, *self._entropy, epoch),
        )
