"""A sample of someone's own files, and what it holds both in a shard and when read in place."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ds_train.data.records import columns
from ds_train.data.records.captions import (
    DEFAULT_FIELDS,
    NoCaption,
    decode_text,
    find_captions,
    in_utf8,
    parse_record,
)
from ds_train.data.records.images import extension_of, is_image
from ds_train.data.records.normalize import Picture, Splitter
from ds_train.data.sources.pairs import AFTER, BEFORE, with_pair_columns
from ds_train.errors import SkipSample

IMAGE_KEYS = ("image_path", "path", "image", "file_name")
NO_IMAGE = f"it names no image under {', '.join(IMAGE_KEYS)}"
_WORDINGS = tuple(
    dict.fromkeys(["txt", *(f"json.{key}" for key in (*columns.INSTRUCTIONS, *columns.CAPTIONS))])
)


@dataclass(frozen=True)
class Entry:
    name: str
    """How messages and the sample's key refer to it."""
    pictures: Mapping[str, Picture] = field(default_factory=dict)
    """By field, such as `jpg` or `src_img.png`."""
    caption_file: Path | None = None
    record: Path | dict[str, Any] | None = None
    problem: str = ""
    """Why it cannot be used, if its name or its record already shows that."""
    is_stray: bool = False
    """A file that belongs to no sample."""


@dataclass(frozen=True)
class Wording:
    """How captions are read."""

    lines: str = "whole"
    encoding: str | None = None
    fields: tuple[str, ...] = DEFAULT_FIELDS


def field_of(picture: Picture, prefix: str = "") -> str:
    if isinstance(picture, bytes):
        return prefix + extension_of(picture)
    return prefix + (picture.suffix[1:].lower() if is_image(picture.suffix) else "png")


def entry_of_record(place: str, stored: dict[str, Any], splitter: Splitter) -> Entry:
    record = splitter.renamed(stored)
    keys = [ours for ours, _ in splitter.columns if ours in columns.IMAGES] or IMAGE_KEYS
    name = next((record[key] for key in keys if isinstance(record.get(key), str)), "")
    if "." in name and is_image(name) and "\0" not in name:
        if not any(record.get(key) for key in ("images", *splitter.picture_columns)):
            picture = splitter.root / name.replace("\\", "/")
            return Entry(name, {field_of(picture): picture}, record=record)
    elif not any(record.get(key) for key in columns.IMAGES):
        record = with_pair_columns(record)
        # Each such key becomes a part of a file's name.
        others = [k for k, value in record.items() if k.isidentifier() and _is_file_name(value)]
        if len(others) > 1:
            splitter = replace(splitter, picture_columns=(*splitter.picture_columns, *others))
    try:
        rest, found = splitter.split(record)
    except SkipSample as reason:
        return Entry(place, problem=str(reason))
    pictures = {field_of(each, key.removesuffix("png")): each for key, each in found.items()}
    return Entry(name if name and pictures else place, pictures, record=json.loads(rest))


def unless_empty(entry: Entry, text_suffices: bool) -> Entry:
    """Without a picture, a record must be a conversation, or a text that was not meant for one."""
    if entry.pictures or entry.problem or not isinstance(record := entry.record, dict):
        return entry
    names_picture = any(isinstance(value, str) and is_image(value) for value in record.values())
    is_text = text_suffices and record.get("text") and not names_picture
    return entry if is_text or teaches_without_caption(record) else replace(entry, problem=NO_IMAGE)


def text_files(entry: Entry, wording: Wording, needs_caption: bool) -> dict[str, bytes]:
    """Its `json`, and a `txt` if it has a caption. A record may serve a family without one."""
    if entry.problem:
        raise SkipSample(entry.problem)
    try:
        record = entry.record or {}
        record = parse_record(record.read_bytes()) if isinstance(record, Path) else record
        text = {"txt": entry.caption_file.read_bytes()} if entry.caption_file else {}
    except OSError as error:
        raise SkipSample(f"{error.filename}: {error.strerror}") from None
    text = in_utf8(text, wording.encoding) if wording.encoding else text
    record = {"source": entry.name} | record | _lists_in_cells(record)
    found = {"json": json.dumps(record).encode()} | text
    roles = {key.partition(".")[0] for key in entry.pictures}
    if roles == {BEFORE, AFTER} and not record.get("instruction_list"):
        return _edit_files(record, found, wording)
    if len(entry.pictures) != 1:
        return found
    try:
        chosen, captions = _captions(found, wording.fields, wording.lines)
    except SkipSample as reason:  # such as for a `prompt` that is a list of messages
        is_optional = isinstance(reason, NoCaption) and not needs_caption
        if is_optional or teaches_without_caption(record):
            return found
        raise
    if chosen != DEFAULT_FIELDS[0]:  # in training, that key would outrank the chosen ones
        record.pop(DEFAULT_FIELDS[0].removeprefix("json."), None)
    if not any(captions) and teaches_without_caption(record):
        return found
    return {
        "txt": captions[0].encode(),
        "json": json.dumps(record | {"captions": captions}).encode(),
    }


def teaches_without_caption(record: Mapping[str, Any]) -> bool:
    return any(
        value is not None and (key in columns.OF_TASKS or key.startswith("caption_"))
        for key, value in record.items()
    )


def _edit_files(
    record: dict[str, Any], found: dict[str, bytes], wording: Wording
) -> dict[str, bytes]:
    """An instruction goes under no caption's key, where it would pass for a description."""
    fields = _WORDINGS if wording.fields == DEFAULT_FIELDS else wording.fields
    try:
        _, wordings = _captions(found, fields, wording.lines)
    except NoCaption:
        raise SkipSample("it has no instruction, in a .txt file or in its record") from None
    if not any(wordings):
        raise SkipSample("its instruction is blank")
    rest = {key: value for key, value in record.items() if f"json.{key}" not in _WORDINGS}
    return {"json": json.dumps(rest | {"edited_prompt_list": wordings}).encode()}


def _captions(
    found: dict[str, bytes], fields: tuple[str, ...], lines: str
) -> tuple[str, list[str]]:
    chosen, captions = find_captions(found, fields)
    if chosen == "txt" and lines != "whole":
        every = filter(None, map(str.strip, decode_text(found["txt"], "txt").split("\n")))
        captions = list(every)[: 1 if lines == "first" else None] or [""]
    return chosen, captions


def _lists_in_cells(record: Mapping[str, Any]) -> dict[str, Any]:
    """A CSV cell holds several captions as JSON text."""
    lists = {}
    for key in ("captions", "edited_prompt_list"):
        if isinstance(cell := record.get(key), str) and re.match(r'[\[{]\s*"', cell):
            with suppress(json.JSONDecodeError):
                lists[key] = json.loads(cell)
    return lists


def _is_file_name(value: Any) -> bool:
    return isinstance(value, str) and "." in value and is_image(value) and "://" not in value
