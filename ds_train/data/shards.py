"""A shard of any source, with its index and its measures. A start reads only their summaries."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ds_train.data.encoded import Cacher, check_headers
from ds_train.data.index import (
    Measurer,
    Measures,
    ShardIndex,
    Summary,
    index_job,
    measure_all,
    summarize,
)
from ds_train.data.samples import Visit
from ds_train.data.source_kinds import locate
from ds_train.data.sources import splits
from ds_train.data.sources.caching import Builders, Job, read_or_build
from ds_train.data.sources.folders.layouts import holds_samples
from ds_train.data.sources.kind import ReadOptions
from ds_train.data.sources.reader import ShardReader
from ds_train.data.sources.tables.reader import streamed_group
from ds_train.data.sources.tar import TarReader, TarShards
from ds_train.errors import SourceError, UserError
from ds_train.files import cache_file, replacing
from ds_train.recipe.data_schema import MASK, OWN_FILE, ImageSource, Source

logger = logging.getLogger(__name__)
_ROW_TYPE = np.dtype("<i4")


class RowFilter(NamedTuple):
    """Decides from its measures whether a row is planned over."""

    keeps: Callable[[Sequence[int]], bool]
    needs: str
    """What the other rows lack."""


CountPieces = Callable[[Sequence[int]], int]
"""From a row's measures: the number of samples that it is split into."""


class Consumer(Protocol):
    """What a family has to say about its sources."""

    def measurer_for(self, source: Source) -> Measurer: ...

    def row_filter(self, source: Source) -> RowFilter | None: ...

    def splitter(self) -> CountPieces | None: ...

    def cacher(self) -> Cacher | None: ...


@dataclass(frozen=True)
class StoredRows:
    """Row numbers in the cache folder, which are counted without being read."""

    file: Path
    count: int

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class Shard:
    reader: ShardReader
    index: Job
    summary: Summary
    rows: range | StoredRows
    """Those that are in use, in order. One that is split comes once for each piece."""
    settings: Source | None = None
    measures: Job | None = None
    is_streamed: bool = False
    """Whether it is fetched, indexed and measured only when the run reaches it."""
    count_pieces: CountPieces | None = None
    """For a streamed shard, whose rows are split only as they are visited."""

    @property
    def num_samples(self) -> int:
        return len(self.rows)

    @property
    def digest(self) -> str:
        """Of the rows in use, as is `content`."""
        return self._in_use(self.summary.digest)

    @property
    def content(self) -> str:
        return self.summary.content and self._in_use(self.summary.content)

    def subset(self, name: str, keeps: Callable[["OpenShard", np.ndarray], np.ndarray]) -> "Shard":
        """`keeps` indexes the rows in use, and `name` is all else that it depends on."""
        rows = self.rows if isinstance(self.rows, range) else self.rows.file.name
        basis = f"{(self.measures or self.index).file.name}\n{rows}\n{name}"
        if not (file := cache_file("rows-v1", basis, ".int32")).exists():
            opened = OpenShard(self)
            with replacing(file) as scratch:
                opened.rows[keeps(opened, opened.rows)].astype(_ROW_TYPE).tofile(scratch)
        return replace(self, rows=StoredRows(file, file.stat().st_size // _ROW_TYPE.itemsize))

    def split(self, count_pieces: CountPieces) -> "Shard":
        def repeats(opened: OpenShard, rows: np.ndarray) -> np.ndarray:
            measures = opened.measures
            assert measures
            return np.arange(len(rows)).repeat([count_pieces(measures[row]) for row in rows])

        if self.is_streamed:
            return replace(self, count_pieces=count_pieces)
        return self.subset("pieces", repeats)

    def _in_use(self, digest: str) -> str:
        if self.num_samples == self.summary.num_rows:
            return digest
        return f"{digest.partition('/')[0]}/{self.num_samples}"  # a cache's may have a count


class OpenShard:
    """Holds a shard's index and measures in memory, and builds them if they are missing."""

    def __init__(self, shard: Shard) -> None:
        self._shard, rows = shard, shard.rows
        self.index = read_or_build(partial(ShardIndex, shard.index.file), shard.index.write)
        if not shard.is_streamed and self.index.summary.content != shard.summary.content:
            raise UserError(f"{shard.reader.name} has changed during the run. Restore it.")
        job = shard.measures
        self.measures = read_or_build(partial(Measures, job.file), job.write) if job else None
        self._problems = self.index.problems | (self.measures.problems if self.measures else {})
        self.rows = np.array(rows) if isinstance(rows, range) else np.fromfile(rows.file, _ROW_TYPE)

    def visit(
        self,
        position: int,
        source: int,
        turn: int,
        entropy: tuple[int, ...],
        step: int | None = None,
    ) -> Visit:
        shard, row = self._shard, int(self.rows[position])
        measures = self.measures[row] if self.measures else ()
        problem, is_filtered = self._problems.get(row, ("", False))
        key, members = self.index[row]
        return Visit(
            *(shard.reader, row, key, members, turn, entropy, source, shard.settings),
            *(measures, problem, is_filtered, row not in self.index.problems),
            step=step,
            piece=position - int(self.rows.searchsorted(self.rows[position])),
            num_pieces=shard.count_pieces(measures) if shard.count_pieces else 1,
        )

    def __iter__(self) -> Iterator[Visit]:
        """For reading each sample once, without random choices."""
        return (self.visit(position, 0, 0, ()) for position in range(len(self.rows)))


def open_shards(
    source: Source, builders: Builders, consumer: Consumer | None = None
) -> list[Shard]:
    measurer = consumer.measurer_for(source) if consumer else None
    named = measurer.picture_columns if measurer else ()
    if isinstance(source, ImageSource) and source.mask == OWN_FILE:
        named += (MASK,)
    kind = locate(source)
    if (
        isinstance(kind, TarShards)
        and kind.paths
        and holds_samples(folder := Path(source.path).expanduser())
    ):
        logger.info(
            f"Only the .tar files in {folder} are read. For the images beside them, give the "
            "source a 'layout'."
        )
    shards = list(indexed(kind.readers(source, ReadOptions(named)), source, builders))
    shards = in_split(shards, splits.ALL if kind.has_own_splits else source.split)
    if not shards:
        of_split = f" of the split '{source.split}'" if source.split else ""
        raise SourceError(f"{source.path} holds no samples{of_split}.")
    if consumer and (headers := [s.summary.cache for s in shards if s.summary.cache]):
        check_headers(source, headers, consumer.cacher())
    if measurer is None or (key := measurer.measure_key()) is None:
        return shards
    shards = [replace(shard, measures=_measures_job(shard, measurer, key)) for shard in shards]
    jobs = [shard.measures for shard in shards if shard.measures and not shard.is_streamed]
    builders.build(jobs, "Measuring the samples of")
    return shards


def indexed(readers: Iterator[ShardReader], source: Source, builders: Builders) -> Iterator[Shard]:
    left = source.limit
    for reader, job in _built(readers, source, builders):
        if streamed := streamed_group(reader):
            group, size = streamed
            summary = Summary(
                size, group.digest, f"{group.digest} {sorted(source.columns.items())}"
            )
        else:
            summary = summarize(job)
        _report(reader, summary, source)
        if rows := range(summary.num_rows)[:left]:
            yield Shard(reader, job, summary, rows, source, is_streamed=bool(streamed))
        if left is not None and (left := left - len(rows)) == 0:
            return


def in_split(shards: list[Shard], split: str | None) -> list[Shard]:
    """By what the samples state, after `locate` has gone by the files' names."""
    if split is None:
        return shards
    wanted = splits.wanted(split)

    def chosen(shard: Shard) -> Shard:
        is_its_own = wanted == splits.TRAIN or splits.is_named_for(wanted, shard.reader.name)
        labels = {wanted, *[""] * is_its_own}
        if not wanted or labels >= {"", *shard.summary.splits}:
            return shard
        return shard.subset(
            f"{sorted(labels)}", lambda opened, rows: np.isin(opened.index.splits, [*labels])[rows]
        )

    kept = (shard for shard in map(chosen, shards) if shard.num_samples)
    return [replace(shard, summary=shard.summary._replace(splits={})) for shard in kept]


def stated_splits(shards: Sequence[Shard]) -> dict[str, str]:
    """A sample's key for each split that one states."""
    return {split: key for shard in shards for split, key in shard.summary.splits.items()}


def fetch_streamed(shards: Sequence[Shard], builders: Builders) -> None:
    builders.build([shard.index for shard in shards])
    builders.build([shard.measures for shard in shards if shard.measures])


def _built(
    readers: Iterator[ShardReader], source: Source, builders: Builders
) -> Iterator[tuple[ShardReader, Job]]:
    waiting = []
    for reader in readers:
        if source.limit and isinstance(
            reader, TarReader
        ):  # only its index tells if more are needed
            yield reader, index_job(reader)
        else:
            waiting.append((reader, index_job(reader)))
    builders.build([job for reader, job in waiting if not streamed_group(reader)], "Indexing")
    yield from waiting


def _report(reader: ShardReader, summary: Summary, source: Source) -> None:
    if summary.damage and not source.allow_damaged:
        raise UserError(
            f"{reader.name} {summary.damage}. Copy it again, remove it, or give its source "
            "'allow_damaged: true'."
        )
    if summary.damage:
        logger.info(
            f"{reader.name} {summary.damage}; {summary.num_rows:,} sample(s) of it are used."
        )
    if summary.note:
        logger.info(f"{reader.name} {summary.note}")


def _measures_job(shard: Shard, measurer: Measurer, key: str) -> Job:
    encoding = shard.settings and shard.settings.encoding
    file = cache_file("measures-v2", f"{shard.index.file.name}\n{encoding}\n{key}")
    whole = replace(shard, rows=range(shard.summary.num_rows))
    return Job(file, lambda: measure_all(OpenShard(whole), measurer, file))
