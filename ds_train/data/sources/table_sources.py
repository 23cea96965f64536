"""From a source's files, folder or Hub name to its tables."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyarrow import parquet

from ds_train.data.records.normalize import column_named
from ds_train.data.sources.locate import Kind, Located
from ds_train.data.sources.table import Table
from ds_train.data.sources.table_files import as_arrow_file
from ds_train.errors import SkipSample, UserError, first_line, suggest
from ds_train.hub_names import split_revision
from ds_train.recipe.schema import HeldOutSource

_ROWS_CHECKED = 1000  # for the mapped columns, as JSON records need not all have the same keys


def open_tables(
    source: HeldOutSource, located: Located, picture_columns: tuple[str, ...] = ()
) -> Iterator[Table]:
    """Lazily, so that a source with a limit fetches no config or file that it will not use."""
    for name, folder, files in _arrow_files(source, located):
        root = Path(source.root) if source.root else folder
        columns = tuple(source.columns.items())
        table = Table(name, Path(), root.absolute(), columns, 0, picture_columns)
        for file in files:
            table = replace(table, file=file)
            if table.num_rows:
                _check_columns(table)
                yield table
            table = replace(table, first_row=table.first_row + table.num_rows)


def _arrow_files(
    source: HeldOutSource, located: Located
) -> Iterator[tuple[Path, Path, list[Path]]]:
    """For each file or config: its name, the folder beside it, and the files of its rows."""
    if located.kind is Kind.TABLE_FILES:
        for path in located.paths:
            if path.suffix.lower() != ".parquet":
                yield path, path.parent, [as_arrow_file(path, source.encoding)]
                continue
            with _datasets(str(path)) as datasets:
                is_empty = not parquet.read_metadata(path).num_rows
                pattern = glob.escape(str(path))
                files = [] if is_empty else _files_of(datasets.Dataset.from_parquet(pattern))
            yield path, path.parent, files
        return

    (path,) = located.paths
    folder = path if path.is_dir() else Path()
    name, revision = split_revision(str(path))
    with _datasets(str(path)) as datasets:
        if located.kind is Kind.SAVED_DATASET:
            yield path, folder, _files_of(_split_of(datasets.load_from_disk(str(path)), source))
            return
        configs: Sequence[str | None] = source.config or [None]
        if source.config == ("all",):
            known = datasets.get_dataset_config_names(name, **revision)
            configs = ["all"] if "all" in known else known
        for config in configs:
            dataset = datasets.load_dataset(name, config, split=source.split or "train", **revision)
            yield Path(name, config or ""), folder, _files_of(dataset)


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


def _files_of(dataset: Any) -> list[Path]:
    return [Path(entry["filename"]) for entry in dataset.cache_files]


def _check_columns(table: Table) -> None:
    found: dict[str, Any] = {}
    for ours, theirs in table.columns:
        rows = iter(range(min(table.num_rows, _ROWS_CHECKED)))
        while column_named(theirs, found) is None:
            if (row := next(rows, None)) is None:
                raise UserError(
                    f"data.sources: columns.{ours}: {table.name} has no column '{theirs}'. "
                    + suggest(theirs, found)
                )
            with suppress(SkipSample):
                found |= table.stored_record(row)
