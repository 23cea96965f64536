"""Finds the samples of a folder, in each of its layouts, or of a list of records."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ds_train.data.records.columns import SIDES
from ds_train.data.records.normalize import Normalizer, check_columns
from ds_train.data.records.pairs import AFTER, BEFORE, WORDS, Group, is_pair
from ds_train.data.records.parsing import parse_record
from ds_train.data.sources.folders.entries import NO_IMAGE, Entry, field_of, unless_empty
from ds_train.data.sources.folders.layouts import TEXTS, Folder
from ds_train.data.sources.folders.meta_files import MetaList
from ds_train.data.sources.tables.files import Row, read_rows
from ds_train.errors import SkipSample, UserError
from ds_train.recipe.data_schema import FolderLayout

_TYPED_HEADER = re.compile(r"(file|image)[ _-]?(name|path)", re.IGNORECASE)


def in_folder(
    folder: Folder,
    layout: FolderLayout,
    normalizer: Normalizer,
    encoding: str | None,
    default_caption: str | None,
) -> list[Entry]:
    deeper = [_stray(name, "it lies in a subfolder") for name in folder.deeper_images]
    if layout == "metadata":
        return _with_metadata(folder, normalizer, encoding) + deeper
    with_files = partial(_with_caption_files, default_caption=default_caption)
    finders: dict[str, Callable[[Folder], Iterator[Entry]]]
    finders = {"files": with_files, "folders": _with_folder_names, "pairs": _as_pairs}
    finders["preferences"] = partial(_as_preferences, default_caption=default_caption)
    return [*finders[layout](folder), *deeper] + [
        _stray(name, "its format is not supported; convert it to JPEG or PNG")
        for name in folder.unsupported()
        if not (layout == "files" and folder.beside(name, ".txt"))  # which is named already
    ]


def with_masks(entries: Sequence[Entry], masks: Folder) -> list[Entry]:
    """A mask has its image's name, with any extension."""
    by_stem = {posixpath.splitext(name)[0]: masks.path / name for name in masks.images}
    stems = (posixpath.splitext(entry.name)[0] for entry in entries)
    found = [by_stem.get(stem) for stem in stems]
    if not any(found):
        raise UserError(
            f"mask: no image in {masks.path} has the name of one of the source's, such as "
            f"{entries[0].name}."
        )
    return [replace(entry, mask=mask) for entry, mask in zip(entries, found, strict=True)]


def in_meta_list(listed: MetaList, normalizer: Normalizer, encoding: str | None) -> list[Entry]:
    return _entries(listed.path, listed.kept(_rows(listed.path, normalizer, encoding)), normalizer)


def _with_caption_files(folder: Folder, default_caption: str | None) -> Iterator[Entry]:
    images, texts = set(folder.images), set(folder.ending_in(".txt"))
    texts -= {folder.caption_files(name)[0] for name in images}
    stems = images | {posixpath.splitext(name)[0] for name in images}
    for name in folder.names:
        if name in images:
            text, record = folder.caption_files(name)
            problem = "no caption lies beside it, as a .txt or .json file of the same name"
            yield Entry(
                name,
                _image(folder, name),
                folder.path / text if text else None,
                folder.path / record if record else None,
                "" if text or record or default_caption is not None else problem,
                default_caption=default_caption,
            )
        elif name in texts and posixpath.splitext(name)[0] not in stems:
            yield _stray(name, "no image of a supported format lies beside this caption")


def _with_folder_names(folder: Folder) -> Iterator[Entry]:
    own_name = Path(os.path.abspath(folder.path)).name  # noqa: PTH100 (a link keeps its name)
    for name in folder.images:
        parent = posixpath.basename(posixpath.dirname(name)) or own_name
        # The number in 10_my_dog or 001.Albatross is a count of repeats, or a class's index.
        caption = re.sub(r"^[0-9]+[_.](?=[^\W\d])", "", parent).replace("_", " ")
        yield Entry(name, _image(folder, name), record={"caption": caption})


def _as_pairs(folder: Folder) -> Iterator[Entry]:
    unmatched = dict.fromkeys(folder.images)
    for group in folder.pairs if any(map(is_pair, folder.pairs)) else folder.implied_pairs:
        names = [*group.get(AFTER, ()), *group.get(BEFORE, ())]
        for name in names:
            del unmatched[name]
        if not is_pair(group):
            problem = f"it is one of {len(names)} images for one edit: {', '.join(names)}"
            yield Entry(names[0], problem=problem if names[1:] else "it has no image to pair with")
            continue
        after, before = names
        images = _image(folder, before, f"{BEFORE}.") | _image(folder, after, f"{AFTER}.")
        yield Entry(after, images, *_text_and_record(folder, group))
    yield from (_stray(name, "its name marks it as no side of an edit") for name in unmatched)


def _as_preferences(folder: Folder, default_caption: str | None) -> Iterator[Entry]:
    unmatched = dict.fromkeys(folder.images)
    for group in folder.ranked:
        names = [name for side in SIDES for name in group.get(side, ())]
        for name in names:
            del unmatched[name]
        if not is_pair(group, SIDES):
            yield Entry(names[0], problem="chosen/ and rejected/ do not each have one of its name")
            continue
        chosen, rejected = (_image(folder, group[side][0], f"{side}.") for side in SIDES)
        texts = _text_and_record(folder, group)
        yield Entry(names[0], chosen | rejected, *texts, default_caption=default_caption)
    yield from (_stray(name, "it lies in neither chosen/ nor rejected/") for name in unmatched)


def _text_and_record(folder: Folder, group: Group) -> tuple[Path | None, Path | None]:
    files = [folder.path / name for name in group[WORDS]]
    return (
        next((file for file in files if file.suffix.lower() in TEXTS), None),
        next((file for file in files if file.suffix.lower() == ".json"), None),
    )


def _with_metadata(folder: Folder, normalizer: Normalizer, encoding: str | None) -> list[Entry]:
    entries: list[Entry] = []
    seen: dict[str, str] = {}
    for name in folder.metadata:
        path, parent = folder.path / name, posixpath.dirname(name)
        if seen.setdefault(parent, name) != name:
            raise UserError(
                f"{folder.path} has both {seen[parent]} and {name}. Remove one, or give the other "
                "as the source."
            )
        own = _in_metadata(path, replace(normalizer, root=path.parent), encoding)
        entries += [replace(entry, name=posixpath.join(parent, entry.name)) for entry in own]
    named = {
        os.path.normpath(each)
        for entry in entries
        for each in entry.images.values()
        if isinstance(each, Path)
    }
    unnamed = [name for name in folder.images if os.path.normpath(folder.path / name) not in named]
    return entries + [_stray(name, "no metadata file names it") for name in unnamed]


def _in_metadata(path: Path, normalizer: Normalizer, encoding: str | None) -> list[Entry]:
    rows = _rows(path, normalizer, encoding)
    entries = _entries(path, rows, normalizer)
    if (typed := _typed_column(entries)) and "image" not in dict(normalizer.columns):
        mapped = (*normalizer.columns, ("image", typed))
        entries = _entries(path, rows, replace(normalizer, columns=mapped))
    if entries and not any(entry.images for entry in entries):
        raise UserError(
            f"{path}: no record names an image that can be used. For instance, {entries[0].name}: "
            f"{entries[0].problem or NO_IMAGE}. Name that column file_name, and start a CSV file "
            "with its header."
        )
    return entries


def _typed_column(entries: Sequence[Entry]) -> str | None:
    """Such as `File Name`, where no usual column names an image."""
    if not entries or any(entry.images for entry in entries):
        return None
    keys = entries[0].record if isinstance(entries[0].record, dict) else {}
    return next(filter(_TYPED_HEADER.fullmatch, keys), None)


def _image(folder: Folder, name: str, prefix: str = "") -> dict[str, Path]:
    path = folder.path / name
    return {field_of(path, prefix): path}


def _stray(name: str, problem: str) -> Entry:
    return Entry(name, problem=problem, is_stray=True)


def _rows(path: Path, normalizer: Normalizer, encoding: str | None) -> list[Row]:
    return list(read_rows(path, encoding, [theirs for _, theirs in normalizer.columns]))


def _entries(path: Path, rows: Sequence[Row], normalizer: Normalizer) -> list[Entry]:
    entries, keys = [], dict[str, Any]()
    for row in rows:
        place = path.name + row.place.replace("line ", ":").replace("record", ", record")
        try:
            if row.problem:
                raise SkipSample(row.problem)
            keys |= (stored := parse_record(row.record))
            entries.append(Entry.of_record(place, normalizer.split(stored)))
        except SkipSample as reason:
            entries.append(Entry(place, problem=str(reason)))
    check_columns(dict(normalizer.columns), path, [keys])
    text_suffices = not any(entry.images for entry in entries)
    return [unless_empty(entry, text_suffices) for entry in entries]
