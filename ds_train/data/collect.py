"""Finds the images, and their captions, in a folder or a JSON list."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.data.images import is_image
from ds_train.errors import UserError
from ds_train.files import read_text

IMAGE_KEYS = ("image_path", "path", "image", "file_name")


@dataclass(frozen=True)
class Entry:
    name: str
    """How messages and the sample's key refer to it."""
    image: Path | None
    """None for a caption or a record that has no image."""
    caption_file: Path | None = None
    record: Path | dict[str, Any] | None = None


def collect(source: Path, root: Path | None) -> list[Entry]:
    if source.is_dir():
        if root is not None:
            raise UserError("--root applies to a JSON or JSONL list, not to a folder.")
        entries = list(_in_folder(source, source, ()))
    elif source.suffix.lower() in (".json", ".jsonl"):
        entries = [_from_record(*row, root or source.parent) for row in _records(source)]
    elif source.exists():
        raise UserError(f"{source} is not a folder, a .json file or a .jsonl file.")
    else:
        raise UserError(f"{source} does not exist.")
    if not entries:
        raise UserError(f"{source} holds no images.")
    return entries


def _in_folder(folder: Path, top: Path, parents: tuple[Path, ...]) -> Iterator[Entry]:
    if folder.resolve() in parents:  # a link back up the tree
        return
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    beside = {(path.stem, path.suffix.lower()): path for path in paths}
    pictured = {name for path in paths if is_image(path.suffix) for name in (path.stem, path.name)}
    for path in paths:
        if path.is_dir():
            yield from _in_folder(path, top, (*parents, folder.resolve()))
        elif is_image(path.suffix):
            text, record = (  # photo.txt, or photo.jpg.txt
                beside.get((path.name, suffix)) or beside.get((path.stem, suffix))
                for suffix in (".txt", ".json")
            )
            yield Entry(os.path.relpath(path, top), path, text, record)
        elif path.suffix.lower() == ".txt" and path.stem not in pictured:
            yield Entry(os.path.relpath(path, top), None, path)


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    if text.lstrip().startswith("["):
        for number, record in enumerate(parse_records(text, path, 1), start=1):
            yield f"{path}, record {number}", record
    else:
        for number, line in enumerate(text.split("\n"), start=1):
            if line.strip():
                yield f"{path}:{number}", parse_records(line, path, number)


def parse_records(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{first_line + error.lineno - 1}: cannot read this line: {error.msg}. "
            "The file should hold one list of records, or one record on each line."
        ) from None


def _from_record(place: str, record: Any, root: Path) -> Entry:
    if not isinstance(record, dict):
        raise UserError(f'{place}: a record looks like {{"image": "a.jpg", "caption": "..."}}.')
    name = next((record[key] for key in IMAGE_KEYS if isinstance(record.get(key), str)), None)
    if not name:
        return Entry(place, None)
    return Entry(name, root / name.replace("\\", "/"), record=record)
