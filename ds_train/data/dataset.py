"""A recipe's sources, indexed, and divided into training and validation samples."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ds_train.data.samples import Visit
from ds_train.data.shards import Consumer, OpenShard, Shard, open_shards
from ds_train.data.sources.caching import Builders
from ds_train.errors import SourceError
from ds_train.recipe.data_schema import DataSection, Source, TrainingSource
from ds_train.recipe.names import split_revision
from ds_train.recipe.schema import Recipe
from ds_train.redaction import without_secrets

_VALIDATION_DRAWS = 4  # beside the uses of a seed in `shuffle`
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
    builders: Builders = _ALONE
    """For the shards that are streamed."""
    repeats: float = 1.0

    @property
    def num_samples(self) -> int:
        return sum(shard.num_samples for shard in self.shards)

    @property
    def epoch_size(self) -> int:
        return max(round(self.num_samples * self.repeats), 1)

    @property
    def is_streamed(self) -> bool:
        return any(shard.is_streamed for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(shard.digest for shard in self.shards).encode()).hexdigest()

    @property
    def content(self) -> str:
        """Like the fingerprint, but of the samples' bytes. Empty if a cache does not state it."""
        contents = [shard.content for shard in self.shards]
        return hashlib.sha256("".join(contents).encode()).hexdigest() if all(contents) else ""


def open_sources(
    data: DataSection, builders: Builders = _ALONE, measurer: Consumer | None = None
) -> list[IndexedSource]:
    is_weighted = any(source.weight for source in data.sources)
    sources, later = [], Builders(start=builders.start)
    for source, name in zip(data.sources, source_names(data.sources), strict=True):
        shards, left_out = _usable_shards(source, builders, measurer)
        shards, held_out = _divided(shards, source) if source.holdout else (shards, [])
        opened = IndexedSource(
            source.path,
            source.weight or 1.0,
            _split(shards, measurer),
            name,
            _split(held_out, measurer),
            left_out,
            later,
            source.repeats,
        )
        sources.append(opened if is_weighted else replace(opened, weight=opened.epoch_size))
    return sources


def open_validation_sources(
    recipe: Recipe,
    training: Sequence[IndexedSource],
    builders: Builders = _ALONE,
    measurer: Consumer | None = None,
) -> list[IndexedSource]:
    """What the training sources hold out, then `validation.sources`."""
    own = recipe.validation.sources
    names = source_names([*recipe.data.sources, *own])[len(recipe.data.sources) :]
    return [replace(source, shards=source.held_out) for source in training if source.held_out] + [
        open_source(source, name, builders, measurer)
        for source, name in zip(own, names, strict=True)
    ]


def open_source(
    source: Source, name: str, builders: Builders, measurer: Consumer | None
) -> IndexedSource:
    """One that is read whole, and mixed with no other."""
    shards, _ = _usable_shards(source, builders, measurer)
    return IndexedSource(source.path, 1.0, _split(shards, measurer), name)


def is_all_cached(sources: Sequence[IndexedSource]) -> bool:
    return all(shard.summary.cache for source in sources for shard in source.shards)


def visits_in_order(sources: Sequence[IndexedSource], limit: int | None = None) -> Iterator[Visit]:
    """Every sample once, with the same random choices at every step and under every seed.

    `limit` is for each source.
    """
    for number, source in enumerate(sources):
        opened = ((OpenShard(shard), shard.num_samples) for shard in source.shards)
        places = ((shard, position) for shard, count in opened for position in range(count))
        for turn, (shard, position) in enumerate(itertools.islice(places, limit)):
            yield shard.visit(position, number, turn, (_VALIDATION_DRAWS, number, turn))


def _usable_shards(
    source: Source, builders: Builders, measurer: Consumer | None
) -> tuple[list[Shard], str]:
    shards = open_shards(source, builders, measurer)
    if not (measurer and (row_filter := measurer.row_filter(source))):
        return shards, ""

    def keeps(opened: OpenShard, _: np.ndarray) -> np.ndarray:
        """Rows that could not be measured stay, so that they are reported when they are skipped."""
        return np.array([bool(v.problem) or row_filter.keeps(v.measures) for v in opened], bool)

    name = f"{row_filter.needs} {source.model_dump_json()}"
    if not (kept := _filled([shard.subset(name, keeps) for shard in shards])):
        raise SourceError(f"no row of {source.path} has {row_filter.needs}.")
    count = sum(s.num_samples for s in shards) - sum(s.num_samples for s in kept)
    return kept, f"{count:,} more lack {row_filter.needs}" if count else ""


def _split(shards: list[Shard], measurer: Consumer | None) -> list[Shard]:
    count_pieces = measurer.splitter() if measurer else None
    return [shard.split(count_pieces) for shard in shards] if count_pieces else shards


def _divided(shards: list[Shard], source: TrainingSource) -> tuple[list[Shard], list[Shard]]:
    """The shards to train on, and those to validate on."""
    holdout = source.holdout

    def side(is_held_out: bool) -> list[Shard]:
        def keeps(opened: OpenShard, rows: np.ndarray) -> np.ndarray:
            return (opened.index.identities[rows] < holdout) == is_held_out

        return [shard.subset(f"holdout {holdout} {is_held_out}", keeps) for shard in shards]

    is_unread = any(shard.is_streamed and isinstance(shard.rows, range) for shard in shards)
    sides = _cut_at_the_end(shards, holdout) if is_unread else (side(False), side(True))
    training, held_out = map(_filled, sides)
    if not (training and held_out):
        share, fix = ("none", "Raise") if training else ("all", "Lower")
        raise SourceError(
            f"a holdout of {holdout} takes {share} of the samples of {source.path}. {fix} it."
        )
    return training, held_out


def _cut_at_the_end(shards: list[Shard], holdout: float) -> tuple[list[Shard], list[Shard]]:
    """Rows from all over a streamed source would have validation fetch all of it."""
    total = sum(shard.num_samples for shard in shards)
    left, training, held_out = total - math.ceil(holdout * total), [], []
    for shard in shards:
        rows = range(shard.num_samples)
        training.append(replace(shard, rows=rows[:left]))
        held_out.append(replace(shard, rows=rows[left:]))
        left = max(left - len(rows), 0)
    return training, held_out


def _filled(shards: list[Shard]) -> list[Shard]:
    return [shard for shard in shards if shard.num_samples]


def source_names(sources: Sequence[Source]) -> list[str]:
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
