"""From a source's files, folder, URL or Hub name to its tables."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pyarrow import parquet

from ds_train.data.caching import file_identity
from ds_train.data.records.normalize import check_columns
from ds_train.data.sources.locate import Kind, Located
from ds_train.data.sources.parquet import row_groups
from ds_train.data.sources.remote import Url, look_up
from ds_train.data.sources.table import Table
from ds_train.data.sources.table_files import as_arrow_file
from ds_train.errors import SkipSample, UserError, first_line, suggest
from ds_train.hub_names import split_revision
from ds_train.recipe.data_schema import HeldOutSource

_ROWS_CHECKED = 1000  # for the mapped columns, as JSON records need not all have the same keys
_MOST_DOWNLOADED = 10**9  # bytes of a Hub dataset, which then is shuffled and held out by content


def open_tables(source: HeldOutSource, located: Located) -> Iterator[Table]:
    """Lazily, so that a source with a limit fetches no config or file that it will not use."""
    if located.kind is Kind.REMOTE_TABLES:
        tables = _streamed(located.urls, is_limited=bool(source.limit))
    elif located.kind is Kind.TABLE_FILES:
        tables = (table for path in located.paths for table in _of_file(path, source))
    else:
        tables = _of_dataset(located, source)
    for number, table in enumerate(table for table in tables if table.num_rows):
        if source.columns and (number == 0 or isinstance(table.store, Path)):
            check_columns(source.columns, table.name, first_records(table))
        yield table


def _of_file(path: Path, source: HeldOutSource) -> Iterator[Table]:
    if path.suffix.lower() != ".parquet":
        file = as_arrow_file(path, source.encoding, source.columns.values())
        yield Table(path, file.name, file)
        return
    with _datasets(str(path)) as datasets:
        if parquet.read_metadata(path).num_rows:
            dataset = datasets.Dataset.from_parquet(glob.escape(str(path)))
            yield from _parts_of(dataset, path, file_identity(path))


def _of_dataset(located: Located, source: HeldOutSource) -> Iterator[Table]:
    (path,) = located.paths
    name, revision = split_revision(str(path))
    split = source.split or "train"
    with _datasets(str(path)) as datasets:
        if located.kind is Kind.SAVED_DATASET:
            yield from _parts_of(_split_of(datasets.load_from_disk(str(path)), source), path)
            return
        configs: Sequence[str | None] = source.config or [None]
        if source.config == ("all",):
            known = datasets.get_dataset_config_names(name, **revision)
            configs = ["all"] if "all" in known else known
        for config in configs:
            if not path.is_dir() and source.stream is not False:
                builder = datasets.load_dataset_builder(name, config, **revision)
                if urls := _worth_streaming(builder, split, source):
                    yield from _streamed(urls, is_limited=bool(source.limit))
                    continue
            dataset = datasets.load_dataset(name, config, split=split, **revision)
            commit = f"{path} {config} {split}" if revision else None
            yield from _parts_of(dataset, Path(name, config or ""), commit)


def _worth_streaming(builder: Any, split: str, source: HeldOutSource) -> list[Url]:
    files = (builder.config.data_files or {}).get(split, []) if builder.name == "parquet" else []
    if source.stream and not files:
        raise UserError(
            f"data.sources: {source.path} has no parquet files in its split '{split}' that could "
            "be streamed. Remove 'stream'."
        )
    look_up(urls := [Url(file) for file in files])
    return urls if source.stream or sum(url.size() for url in urls) > _MOST_DOWNLOADED else []


def _streamed(urls: Sequence[Url], is_limited: bool) -> Iterator[Table]:
    with ThreadPoolExecutor(16) as pool:  # as each footer takes some round trips
        footers = map(row_groups, urls) if is_limited else list(pool.map(row_groups, urls))
    for groups in footers:
        first_row = 0
        for group in groups:
            yield Table(group.url, f"{group.url.identity()}\n{group.number}", group, first_row)
            first_row += group.num_rows


def _parts_of(dataset: Any, name: Path, identity: str | None = None) -> Iterator[Table]:
    """With an `identity` of their origin, hosts that each have a copy can share the indexes."""
    first_row = 0
    for file in (Path(entry["filename"]) for entry in dataset.cache_files):
        table = Table(name, f"{identity or file_identity(file)}\n{first_row}", file, first_row)
        yield table
        first_row += table.num_rows


def first_records(table: Table) -> Iterable[dict[str, Any]]:
    for row in range(min(table.num_rows, _ROWS_CHECKED)):
        with suppress(SkipSample):
            yield table.stored_record(row)


@contextmanager
def _datasets(name: str) -> Iterator[Any]:
    import datasets

    if Path(name).exists():  # a download is the one thing slow enough to need a bar
        datasets.disable_progress_bars()
    try:
        yield datasets
    except (
        OSError,
        KeyError,
        ValueError,
        RuntimeError,
        datasets.exceptions.DatasetsError,
    ) as error:
        cause = error.__cause__ or error
        said = " ".join(str(cause).split()) if isinstance(cause, ValueError) else first_line(cause)
        where = "" if Path(name).exists() else f", which is not in {Path.cwd()}, from the Hub"
        raise UserError(f"data.sources: cannot load {name}{where}: {said}") from None


def _split_of(saved: Any, source: HeldOutSource) -> Any:
    if not isinstance(saved, dict):
        if source.split:
            raise UserError(f"data.sources: {source.path} has no splits. Remove 'split'.")
        return saved
    if (split := source.split or "train") not in saved:
        raise UserError(
            f"data.sources: {source.path} has no split '{split}'. {suggest(split, saved)}"
        )
    return saved[split]
