"""Finds the samples of a folder, in each of its layouts, or of a list of records."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ds_train.data.records.entries import NO_IMAGE, Entry, entry_of_record, field_of, unless_empty
from ds_train.data.records.normalize import Splitter, column_named
from ds_train.data.sources.folder_layouts import TEXTS, Folder
from ds_train.data.sources.meta_files import MetaList
from ds_train.data.sources.pairs import AFTER, BEFORE, WORDS, is_pair
from ds_train.data.sources.table_files import is_csv, parse_records, read_rows
from ds_train.errors import UserError, suggest
from ds_train.files import read_text
from ds_train.recipe.schema import Layout

Record = tuple[str, Any]  # what follows the file's name where a message names it, and its content


def in_folder(
    folder: Folder, layout: Layout, splitter: Splitter, encoding: str | None
) -> list[Entry]:
    if layout == "metadata":
        return _with_metadata(folder, splitter, encoding)
    finders = {"files": _with_caption_files, "folders": _with_folder_names, "pairs": _as_pairs}
    return list(finders[layout](folder))


def in_other_formats(folder: Folder, layout: Layout) -> list[Entry]:
    """But for those that `in_folder` accounts for, by their caption file or their record."""
    return [
        _stray(name, "its format is not supported; convert it to JPEG or PNG")
        for name in folder.unsupported()
        if layout != "metadata" and not (layout == "files" and folder.beside(name, ".txt"))
    ]


def in_list(path: Path, splitter: Splitter, encoding: str | None, label: str) -> list[Entry]:
    return _entries(path, list(_records(path, encoding)), splitter, label)


def in_meta_list(listed: MetaList, splitter: Splitter, encoding: str | None) -> list[Entry]:
    records = listed.kept(list(_records(listed.path, encoding)))
    return _entries(listed.path, records, replace(splitter, root=listed.root), listed.path.name)


def _with_caption_files(folder: Folder) -> Iterator[Entry]:
    pictures, texts = set(folder.pictures), set(folder.ending_in(".txt"))
    pictured = pictures | {posixpath.splitext(name)[0] for name in pictures}
    for name in folder.names:
        if name in pictures:
            text, record = folder.beside(name, *TEXTS), folder.beside(name, ".json")
            problem = "no caption lies beside it, as a .txt or .json file of the same name"
            yield Entry(
                name,
                _picture(folder, name),
                folder.path / text if text else None,
                folder.path / record if record else None,
                "" if text or record else problem,
            )
        elif name in texts and posixpath.splitext(name)[0] not in pictured:
            yield _stray(name, "no image of a supported format lies beside this caption")


def _with_folder_names(folder: Folder) -> Iterator[Entry]:
    own_name = Path(os.path.abspath(folder.path)).name  # noqa: PTH100 (a link keeps its name)
    for name in folder.pictures:
        parent = posixpath.basename(posixpath.dirname(name)) or own_name
        # The number in 10_my_dog or 001.Albatross is a count of repeats, or a class's index.
        caption = re.sub(r"^[0-9]+[_.](?=[^\W\d])", "", parent).replace("_", " ")
        yield Entry(name, _picture(folder, name), record={"caption": caption})


def _as_pairs(folder: Folder) -> Iterator[Entry]:
    unmatched = dict.fromkeys(folder.pictures)
    for group in folder.pairs:
        names = [*group.get(AFTER, ()), *group.get(BEFORE, ())]
        for name in names:
            del unmatched[name]
        if not is_pair(group):
            problem = f"it is one of {len(names)} pictures for one edit: {', '.join(names)}"
            yield Entry(
                names[0], problem=problem if names[1:] else "it has no picture to pair with"
            )
            continue
        after, before = names
        pictures = _picture(folder, before, f"{BEFORE}.") | _picture(folder, after, f"{AFTER}.")
        files = [folder.path / name for name in group[WORDS]]
        text = next((file for file in files if file.suffix.lower() in TEXTS), None)
        record = next((file for file in files if file.suffix.lower() == ".json"), None)
        yield Entry(after, pictures, text, record)
    yield from (_stray(name, "its name marks it as no side of an edit") for name in unmatched)


def _with_metadata(folder: Folder, splitter: Splitter, encoding: str | None) -> list[Entry]:
    entries: list[Entry] = []
    seen: dict[str, str] = {}
    for name in folder.metadata:
        path, parent = folder.path / name, posixpath.dirname(name)
        if seen.setdefault(parent, name) != name:
            raise UserError(
                f"{folder.path} has both {seen[parent]} and {name}. Remove one, or give the other "
                "as the source."
            )
        own = in_list(path, replace(splitter, root=path.parent), encoding, path.name)
        if own and not any(entry.pictures for entry in own):
            raise UserError(
                f"{path}: no record names a picture that can be used. For instance, {own[0].name}: "
                f"{own[0].problem or NO_IMAGE}. Name that column file_name, and start a CSV file "
                "with its header."
            )
        entries += [replace(entry, name=posixpath.join(parent, entry.name)) for entry in own]
    named = {os.path.normpath(each) for entry in entries for each in entry.pictures.values()}
    unnamed = [
        name for name in folder.pictures if os.path.normpath(folder.path / name) not in named
    ]
    return entries + [_stray(name, "no metadata file names it") for name in unnamed]


def _picture(folder: Folder, name: str, prefix: str = "") -> dict[str, Path]:
    path = folder.path / name
    return {field_of(path, prefix): path}


def _stray(name: str, problem: str) -> Entry:
    return Entry(name, problem=problem, is_stray=True)


def _records(path: Path, encoding: str | None) -> Iterator[Record]:
    if is_csv(path):
        for place, row in read_rows(path, encoding):
            yield place.replace("line ", ":"), json.loads(row)
        return
    text = read_text(path)
    if text.lstrip().startswith("["):
        for number, record in enumerate(parse_records(text, path, 1), start=1):
            yield f", record {number}", record
    else:
        for number, line in enumerate(text.split("\n"), start=1):
            if line.strip():
                yield f":{number}", parse_records(line, path, number)


def _entries(path: Path, records: Sequence[Record], splitter: Splitter, label: str) -> list[Entry]:
    found: dict[str, Any] = {}
    for place, record in records:
        if not isinstance(record, dict):
            raise UserError(
                f'{path}{place}: a record looks like {{"image": "a.jpg", "caption": "..."}}.'
            )
        found |= record
    for ours, theirs in splitter.columns:
        if records and column_named(theirs, found) is None:
            raise UserError(
                f"data.sources: columns.{ours}: {path} has no column '{theirs}'. "
                + suggest(theirs, found)
            )
    entries = [entry_of_record(label + place, record, splitter) for place, record in records]
    text_suffices = not any(entry.pictures for entry in entries)
    return [unless_empty(entry, text_suffices) for entry in entries]
