"""What the `SOURCE` of `ds-train shards` leads to."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

from ds_train.data.records import columns
from ds_train.data.records.entries import Entry, entry_of_record, unless_empty
from ds_train.data.records.images import upright_size
from ds_train.data.records.normalize import Splitter
from ds_train.data.sources.folder_entries import in_folder, in_list, in_meta_list, in_other_formats
from ds_train.data.sources.folder_layouts import Folder
from ds_train.data.sources.locate import META_FILES, TABLES, Kind, Located, dataset_in
from ds_train.data.sources.meta_files import read_meta
from ds_train.data.sources.table import Row, Table
from ds_train.data.sources.table_sources import open_tables
from ds_train.errors import UserError, suggest
from ds_train.recipe.schema import HeldOutSource, Layout

Item = Entry | Row  # a row may store its pictures, so it is read only when its turn comes
_ROWS_TRIED = 100


class Found(NamedTuple):
    items: list[Item]
    layout: Layout | None = None
    hint: str = ""
    """What to try, should none of them be usable."""
    left_out: Sequence[Entry] = ()
    """Kept apart, as the number of items decides their shuffled order."""


def find_items(source: Path, root: Path | None, layout: str, encoding: str | None) -> Found:
    if layout not in get_args(Layout):
        raise UserError(f"--layout: there is no '{layout}'. {suggest(layout, get_args(Layout))}")
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if source.is_dir():
        found = _in_folder(Folder(source), root, cast(Layout, layout), encoding)
    elif layout != "auto":
        raise UserError(f"--layout applies to a folder, which {source} is not.")
    else:
        found = Found(_in_file(source, root, encoding))
    if not (found.items or found.left_out):
        raise UserError(f"{source} holds no images.")
    return found


def entry_of(item: Item) -> Entry:
    if isinstance(item, Entry):
        return item
    table, number = item
    place = f"{table.name.name}, {table.key(number)}"
    entry = entry_of_record(place, table.stored_record(number), table.splitter)
    return unless_empty(entry, text_suffices=True)


def _in_folder(folder: Folder, root: Path | None, stated: Layout, encoding: str | None) -> Found:
    may_be_dataset = stated == "auto" and not (folder.captioned or folder.metadata)
    if may_be_dataset and (dataset := dataset_in(folder.path.absolute())):
        return Found(list(_rows(dataset, folder.path, root)))
    if root is not None:
        raise UserError("--root applies to a JSON or JSONL list, not to a folder.")
    if (layout := folder.layout(stated)) != "files":
        folder.refuse_mixed_splits()
    splitter = Splitter(folder.path, folder.path, (), columns.NAMED_PICTURES)
    hint = folder.hint() if layout == "files" else ""
    if layout == "files" and folder.pictures and not folder.captioned:
        hint += " To caption each picture with the name of its folder, add --layout folders."
    items = in_folder(folder, layout, splitter, encoding)
    return Found(list(items), layout, hint, in_other_formats(folder, layout))


def _in_file(source: Path, root: Path | None, encoding: str | None) -> list[Item]:
    ending = source.suffix.lower()
    splitter = Splitter(source, root or source.parent, (), columns.NAMED_PICTURES)
    if ending in META_FILES:
        lists = read_meta(source, root, encoding)
        return [entry for listed in lists for entry in in_meta_list(listed, splitter, encoding)]
    if ending == ".parquet":
        return list(_rows(Located(Kind.TABLE_FILES, [source.absolute()]), source, root))
    if ending in TABLES:
        return list(in_list(source, splitter, encoding, str(source)))
    raise UserError(f"{source} is not a folder, or a {', '.join((*TABLES, *META_FILES))} file.")


def _rows(located: Located, source: Path, root: Path | None) -> Iterator[Row]:
    section = HeldOutSource(path=str(source), root=str(root) if root else None)
    for table in open_tables(section, located):
        table = replace(table, picture_columns=(*columns.NAMED_PICTURES, *_other_pictures(table)))
        yield from (Row(table, number) for number in range(table.num_rows))


def _other_pictures(table: Table) -> list[str]:
    """No family is at hand to choose among stored pictures, so each keeps its column's name."""
    stored = dict.fromkeys(table.splitter.declared)
    for row in range(min(table.num_rows, _ROWS_TRIED)):
        stored |= {name: None for name, cell in table.stored_record(row).items() if _shows(cell)}
    is_main = len(stored) == 1 and table.splitter.declared
    return [name for name in stored if name not in columns.IMAGES and not is_main]


def _shows(cell: Any) -> bool:
    if isinstance(cell, list):
        return bool(cell) and _shows(cell[0])
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return isinstance(content, bytes) and upright_size(io.BytesIO(content)) != (0, 0)
