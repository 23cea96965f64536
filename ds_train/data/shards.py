"""A shard is a tar file or a stretch of a table's rows, with its index and its measures."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ds_train.data.caching import Builders, read_or_build
from ds_train.data.columnar import Ragged
from ds_train.data.encoded import Cacher, Header, check_headers
from ds_train.data.index import ShardIndex, index_file, summarize
from ds_train.data.records.images import is_image
from ds_train.data.samples import Sample, Visit
from ds_train.data.sources.folder import open_listings
from ds_train.data.sources.folder_layouts import holds_samples
from ds_train.data.sources.locate import Kind, expanded, locate
from ds_train.data.sources.remote import Url, look_up, matching
from ds_train.data.sources.table import Row, Table
from ds_train.data.sources.table_sources import open_tables
from ds_train.data.table_index import Stretch, stretches, summarize_stretch
from ds_train.errors import FilteredOut, SkipSample
from ds_train.files import cache_file, replacing
from ds_train.recipe.schema import HeldOutSource

MEASURES_VERSION = 1


class Measurer(Protocol):
    @property
    def picture_columns(self) -> tuple[str, ...]: ...

    def measure_key(self) -> str | None: ...

    def measure(self, sample: Sample) -> Sequence[int]: ...


class RowFilter(NamedTuple):
    """Decides from their measures which of a source's rows are planned over."""

    keeps: Callable[[Ragged], np.ndarray]
    needs: str
    """What the other rows lack."""


class Reader(Protocol):
    def measurer_for(self, source: HeldOutSource) -> Measurer: ...

    def row_filter(self, source: HeldOutSource) -> RowFilter | None: ...

    def cacher(self) -> Cacher | None: ...


@dataclass(frozen=True)
class Shard:
    path: Path | Url
    index_file: Path
    digest: str
    num_stored: int
    rows: range | np.ndarray
    """Those of its samples that are in use: the first ones, or any."""
    stretch: Stretch | None = None
    num_missing: int = 0
    """Of the pictures that a table names. When one turns up, its measures are out of date."""
    measures_file: Path | None = None
    settings: HeldOutSource | None = None
    cache: Header | None = None
    """If `ds-train cache` wrote it."""

    @property
    def num_samples(self) -> int:
        return len(self.rows)

    @property
    def digest_in_use(self) -> str:
        if self.num_samples == self.num_stored:
            return self.digest
        return f"{self.digest.partition('/')[0]}/{self.num_samples}"  # a cache's may have a count

    def divided(self, holdout: float) -> "tuple[Shard, Shard]":
        """The samples to train on, and those to hold out."""
        rows = np.asarray(self.rows, np.int32)
        is_held_out = ShardIndex(self.index_file).identities()[rows] < holdout
        return replace(self, rows=rows[~is_held_out]), replace(self, rows=rows[is_held_out])

    def filtered(self, row_filter: RowFilter) -> "Shard":
        """Rows that could not be measured stay, so that they are reported when they are skipped."""
        assert self.measures_file
        rows = np.asarray(self.rows, np.int32)
        values, starts, stops = _Measures(self.measures_file).of_rows(rows)
        is_kept = starts == stops
        is_kept[~is_kept] = row_filter.keeps(Ragged(values, starts[~is_kept], stops[~is_kept]))
        return self if is_kept.all() else replace(self, rows=rows[is_kept])


class OpenShard:
    """Holds a shard's index and measures in memory."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._index = ShardIndex(shard.index_file)
        self._measures = _Measures(shard.measures_file) if shard.measures_file else None

    def visit(self, position: int, source: int, turn: int, entropy: tuple[int, ...]) -> Visit:
        shard, row = self._shard, int(self._shard.rows[position])
        problem = "" if self._index.problems is None else str(self._index.problems[row])
        measures, problem = self._measures[row] if self._measures else ((), problem)
        stored = Row(shard.stretch.table, shard.stretch.rows[row]) if shard.stretch else None
        visit = Visit(shard.path, *self._index[row], turn, entropy)
        visit.source, visit.measures, visit.problem, visit.row = source, measures, problem, stored
        visit.is_filtered = self._measures is not None and row in self._measures.filtered
        visit.settings = shard.settings
        return visit

    def columns(self, positions: np.ndarray) -> tuple[Ragged, Ragged]:
        """The measures and the members' sizes of some samples of a measured shard."""
        assert self._measures
        in_use = self._shard.rows
        rows = in_use[positions] if isinstance(in_use, np.ndarray) else positions
        return self._measures.of_rows(rows), self._index.sizes(rows)


def open_shards(source: HeldOutSource, builders: Builders, reader: Reader | None) -> list[Shard]:
    located = locate(source.path, source.layout)
    measurer = reader.measurer_for(source) if reader else None
    if located.kind is Kind.SHARDS:
        if holds_samples(folder := Path(source.path).expanduser()):
            builders.announce(
                f"Only the .tar files in {folder} are read. For the pictures beside them, give "
                "the source a 'layout'."
            )
        shards = _tar_shards(located.paths, source, builders)
    elif located.kind is Kind.REMOTE_SHARDS:
        urls = list(dict.fromkeys(url for each in expanded(source.path) for url in matching(each)))
        look_up(urls if source.limit is None else [])
        shards = _tar_shards(urls, source, builders)
    else:
        named = measurer.picture_columns if measurer else ()
        if located.kind in (Kind.FOLDER, Kind.META):
            tables: Iterable[Table] = open_listings(source, located, named, builders.announce)
        else:
            tables = open_tables(source, located, named)
        shards = _table_shards(tables, source.limit, builders)
    shards = [replace(shard, settings=source) for shard in shards]
    if reader and (headers := [shard.cache for shard in shards if shard.cache]):
        check_headers(source.path, headers, reader.cacher())
    if measurer is None or (key := measurer.measure_key()) is None:
        return shards

    def file_of(shard: Shard) -> Path:
        identity = f"{shard.index_file.name}\n{shard.num_missing}\n{key}"
        identity += f"\n{source.encoding}" if source.encoding else ""
        return cache_file(f"measures-v{MEASURES_VERSION}", identity)

    def measured(shard: Shard) -> Shard:
        file = file_of(shard)
        read_or_build(partial(_Measures, file), partial(_measure, shard, measurer, file))
        return replace(shard, measures_file=file)

    return builders.map(measured, shards, file_of, "Measuring the samples of")


def _tar_shards(
    paths: Sequence[Path | Url], source: HeldOutSource, builders: Builders
) -> list[Shard]:
    summary_of, limit = partial(summarize, allow_damaged=source.allow_damaged), source.limit
    if limit is None:
        summaries = iter(builders.map(summary_of, paths, index_file, "Indexing"))
    else:
        summaries = map(summary_of, paths)  # one by one, as most may never be needed
    shards = []
    for path, size, digest, damage, cache in summaries:
        if damage:
            builders.announce(f"{path} {damage}; {size:,} sample(s) of it are used.")
        if size:
            rows = range(size)[:limit]
            shards.append(Shard(path, index_file(path), digest, size, rows, cache=cache))
        if limit is not None and (limit := limit - size) <= 0:
            break
    return shards


def _table_shards(tables: Iterable[Table], limit: int | None, builders: Builders) -> list[Shard]:
    parts, left = [], limit
    for table in tables:
        parts += stretches(table, min(table.num_rows, left or table.num_rows))
        if left is not None and (left := left - table.num_rows) <= 0:
            break
    summaries = builders.map(summarize_stretch, parts, Stretch.index_file, "Indexing")
    shards = []
    for part, (digest, missing) in zip(parts, summaries, strict=True):
        size, file = len(part.rows), part.index_file()
        shards.append(Shard(part.table.name, file, digest, size, range(size), part, len(missing)))
    return shards


class _Measures:
    def __init__(self, file: Path) -> None:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            self._first_value = arrays["first_value"]  # [samples + 1]
            self._values = arrays["values"]
            self._problems = arrays["problems"]  # [samples]
            if "filtered" not in arrays and any(self._problems):
                raise ValueError("older measures, which do not tell faults from filters")
            self.filtered = set(map(int, arrays.get("filtered", ())))  # rows

    def of_rows(self, rows: np.ndarray) -> Ragged:
        return Ragged.of_rows(self._values, self._first_value, rows)

    def __getitem__(self, row: int) -> tuple[tuple[int, ...], str]:
        values = self._values[slice(*self._first_value[row : row + 2].tolist())]
        return tuple(values.tolist()), str(self._problems[row])


def _measure(shard: Shard, measurer: Measurer, file: Path) -> None:
    whole = OpenShard(replace(shard, rows=range(shard.num_stored)))
    measures: list[Sequence[int]] = []
    problems, filtered = [], []
    for row in range(shard.num_stored):
        visit = whole.visit(row, source=0, turn=0, entropy=())
        try:
            if visit.problem:
                raise SkipSample(visit.problem)
            measures.append(measurer.measure(visit.read(_without_pictures(visit))))
            problems.append("")
        except SkipSample as reason:
            measures.append(())
            problems.append(str(reason))
            filtered += [row] * isinstance(reason, FilteredOut)
    write_measures(file, measures, problems, filtered)


def write_measures(
    file: Path, measures: Sequence[Sequence[int]], problems: Sequence[str], filtered: Sequence[int]
) -> None:
    with replacing(file) as scratch:
        np.savez_compressed(
            scratch,
            version=MEASURES_VERSION,
            first_value=np.cumsum([0, *map(len, measures)]),
            values=np.array(list(itertools.chain(*measures)), np.int64),
            problems=np.array(problems),
            filtered=np.array(filtered, np.int64),
        )


def _without_pictures(visit: Visit) -> list[str]:
    return [field for field in visit.members if not is_image(field)]
