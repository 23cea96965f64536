"""The kinds of source that are tables: files, URLs, and Hugging Face datasets."""

import glob
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from pyarrow import parquet

from ds_train.data.records.normalize import Normalizer, check_columns
from ds_train.data.sources.caching import file_identity
from ds_train.data.sources.kind import TABLES, ReadOptions, SourceKind, SourcePath, each_once
from ds_train.data.sources.remote import Url, look_up
from ds_train.data.sources.tables.files import as_arrow_file
from ds_train.data.sources.tables.parquet import RowGroup, row_groups
from ds_train.data.sources.tables.reader import Table, TableReader, shard_rows, within_limit
from ds_train.errors import SkipSample, SourceError, first_line, suggest
from ds_train.recipe.data_schema import Source
from ds_train.recipe.names import split_revision

_ROWS_CHECKED = 1000  # for the mapped columns, as JSON records need not all have the same keys
_MOST_DOWNLOADED = 10**9  # bytes of a Hub dataset, which then is shuffled and split by content


class Tables(SourceKind):
    def readers(self, source: Source, options: ReadOptions) -> Iterator[TableReader]:
        for table, count in within_limit(self.tables(source), source.limit):
            root = Path(source.root).absolute() if source.root else self._root(table)
            normalizer = Normalizer(root, (*source.columns.items(),), options.image_columns)
            parts = [range(count)] if isinstance(table.store, RowGroup) else shard_rows(count)
            yield from (TableReader(table, rows, normalizer) for rows in parts)

    def tables(self, source: Source) -> Iterator[Table]:
        for number, table in enumerate(table for table in self._open(source) if table.num_rows):
            if source.columns and (number == 0 or isinstance(table.store, Path)):
                check_columns(source.columns, table.name, first_records(table))
            yield table

    @abstractmethod
    def _open(self, source: Source) -> Iterator[Table]:
        """Lazily, so that a source with a limit fetches no config or file that it will not use."""

    def _root(self, table: Table) -> Path:
        """Where image paths start by default."""
        return next(filter(Path.is_dir, self.paths), Path()).absolute()


class TableFiles(Tables):
    description = "table files"
    keys = ("columns", "root", "split", "encoding")

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        files = [match for match in path.matches if _is_table(match)]
        if not files and len(path.matches) == 1:
            names = glob.glob("**/*.parquet", root_dir=path.matches[0], recursive=True)  # noqa: PTH207
            files = [path.matches[0] / name for name in sorted(names)]
        return cls(each_once(files)) if files else None

    def _open(self, source: Source) -> Iterator[Table]:
        return (table for path in self.paths for table in _of_file(path, source))

    def _root(self, table: Table) -> Path:
        return Path(str(table.name)).parent


class RemoteParquet(Tables):
    description = "parquet files at a URL"
    keys = ("columns", "root", "split")

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        if not (path.is_url and path.url_name.endswith(TABLES)):
            return None
        if not path.url_name.endswith(".parquet"):
            raise SourceError(f"{path.text}: only shards and parquet files are read from URLs.")
        return cls(urls=path.urls())

    def _open(self, source: Source) -> Iterator[Table]:
        return _streamed(self.urls, is_limited=bool(source.limit))


class SavedDataset(Tables):
    description = "a folder from save_to_disk"
    keys = ("columns", "root", "split")
    has_own_splits = True

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        marks = (
            each / name for each in path.matches for name in ("state.json", "dataset_dict.json")
        )
        is_saved = len(path.matches) == 1 and any(mark.is_file() for mark in marks)
        return cls([path.matches[0].absolute()]) if is_saved else None

    def _open(self, source: Source) -> Iterator[Table]:
        (path,) = self.paths
        with _datasets(str(path)) as datasets:
            yield from _parts_of(_split_of(datasets.load_from_disk(str(path)), source), path)


class HubDataset(Tables):
    """Or a copy of one, whose card lists its splits."""

    description = "a dataset"
    keys = ("columns", "root", "split", "config", "stream")
    has_own_splits = True

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        if path.is_hub_name:
            return cls([Path(path.text)])
        if len(path.matches) != 1 or not (card := path.matches[0] / "README.md").is_file():
            return None
        is_copy = re.search(rb"^configs:", card.read_bytes(), re.MULTILINE)
        return cls([card.parent.absolute()]) if is_copy else None

    def _open(self, source: Source) -> Iterator[Table]:
        (path,), split = self.paths, source.split or "train"
        name, revision = split_revision(str(path))
        with _datasets(str(path)) as datasets:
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


def _of_file(path: Path, source: Source) -> Iterator[Table]:
    if path.suffix.lower() != ".parquet":
        file = as_arrow_file(path, source.encoding, source.columns.values())
        yield Table(path, file.name, file)
        return
    with _datasets(str(path)) as datasets:
        if parquet.read_metadata(path).num_rows:
            dataset = datasets.Dataset.from_parquet(glob.escape(str(path)))
            yield from _parts_of(dataset, path, file_identity(path))


def _worth_streaming(builder: Any, split: str, source: Source) -> list[Url]:
    files = (builder.config.data_files or {}).get(split, []) if builder.name == "parquet" else []
    if source.stream and not files:
        raise SourceError(
            f"{source.path} has no parquet files in its split '{split}' that could "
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
        raise SourceError(f"cannot load {name}{where}: {said}") from None


def _split_of(saved: Any, source: Source) -> Any:
    if not isinstance(saved, dict):
        if source.split:
            raise SourceError(f"{source.path} has no splits. Remove 'split'.")
        return saved
    if (split := source.split or "train") not in saved:
        raise SourceError(f"{source.path} has no split '{split}'. {suggest(split, saved)}")
    return saved[split]


def _is_table(path: Path) -> bool:
    if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zst") and path.stem.lower().endswith(TABLES):
        raise SourceError(f"{path} is compressed. Decompress it.")
    return path.is_file() and path.suffix.lower() in TABLES
