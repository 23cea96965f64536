"""From a recipe's source to the readers of its shards. Every command comes through here."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ds_train.data.records.captions import DEFAULT_FIELDS
from ds_train.data.records.normalize import Normalizer
from ds_train.data.sources.folder import FolderReader, Listing, open_listings
from ds_train.data.sources.folder_layouts import holds_samples
from ds_train.data.sources.locate import Kind, Located
from ds_train.data.sources.parquet import RowGroup
from ds_train.data.sources.reader import Reader
from ds_train.data.sources.remote import look_up
from ds_train.data.sources.table import Table, TableReader, shard_rows
from ds_train.data.sources.table_sources import open_tables
from ds_train.data.sources.tar import TarReader
from ds_train.recipe.data_schema import HeldOutSource


def open_readers(
    source: HeldOutSource,
    located: Located,
    named: tuple[str, ...],
    announce: Callable[[str], None],
    caption_fields: tuple[str, ...] = DEFAULT_FIELDS,
) -> Iterator[Reader]:
    """Lazily, as a limit may need few. Images in the columns `named` keep that name."""
    if located.kind in (Kind.SHARDS, Kind.REMOTE_SHARDS):
        look_up(located.urls if source.limit is None else [])
        if located.paths and holds_samples(folder := Path(source.path).expanduser()):
            announce(
                f"Only the .tar files in {folder} are read. For the images beside them, give "
                "the source a 'layout'."
            )
        for path in located.paths or located.urls:
            yield TarReader(path, source.encoding, source.columns.get("image"))
        return

    is_listed = located.kind in (Kind.FOLDER, Kind.META)
    tables: Iterable[Table] = (
        open_listings(source, located, named, caption_fields)
        if is_listed
        else open_tables(source, located)
    )
    left = source.limit
    for table in tables:
        count = min(table.num_rows, left or table.num_rows)
        if isinstance(table, Listing):
            for note in table.notes():
                announce(note)
            yield from (FolderReader(table, rows, table.normalizer) for rows in shard_rows(count))
        else:
            normalizer = Normalizer(
                _root(source, located, table), (*source.columns.items(),), named
            )
            parts = [range(count)] if isinstance(table.store, RowGroup) else shard_rows(count)
            yield from (TableReader(table, rows, normalizer) for rows in parts)
        if left is not None and (left := left - count) == 0:
            return


def streamed_group(reader: Reader) -> tuple[RowGroup, int] | None:
    """With its number of rows in use, for a shard that is not fetched until it is needed."""
    if isinstance(reader, TableReader) and isinstance(reader.table.store, RowGroup):
        return reader.table.store, len(reader.rows)
    return None


def _root(source: HeldOutSource, located: Located, table: Table) -> Path:
    if source.root:
        return Path(source.root).absolute()
    if located.kind is Kind.TABLE_FILES:
        return Path(str(table.name)).parent
    return next(filter(Path.is_dir, located.paths), Path()).absolute()
