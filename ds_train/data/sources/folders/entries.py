"""A sample of someone's own files, and the text files that it gets in a shard or in a listing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ds_train.data.records import columns
from ds_train.data.records.captions import DEFAULT_FIELDS, NoCaption, stated_captions
from ds_train.data.records.images import extension_of, is_image
from ds_train.data.records.normalize import ImageRef, Normalizer, Record, as_json
from ds_train.data.records.pairs import AFTER, BEFORE
from ds_train.data.records.parsing import decode_text, in_utf8, parse_record, unpacked
from ds_train.errors import SkipSample

NO_IMAGE = f"it names no image under {', '.join(columns.NAMES)}"
_INSTRUCTIONS = tuple(
    dict.fromkeys(["txt", *(f"json.{key}" for key in (*columns.INSTRUCTIONS, *columns.CAPTIONS))])
)


@dataclass(frozen=True)
class Entry:
    name: str
    """How messages and the sample's key refer to it."""
    images: Mapping[str, ImageRef] = field(default_factory=dict)
    """By field, such as `jpg` or `src_img.png`."""
    caption_file: Path | None = None
    record: Path | dict[str, Any] | None = None
    problem: str = ""
    """Why it cannot be used, if its name or its record already shows that."""
    is_stray: bool = False
    """A file that belongs to no sample."""
    mask: Path | None = None
    default_caption: str | None = None
    """For an image whose record, if it has one, holds no caption."""

    @classmethod
    def of_record(cls, place: str, record: Record) -> "Entry":
        images = {
            field_of(each, key.removesuffix("png")): each for key, each in record.images.items()
        }
        return cls(record.name or place, images, record=parse_record(as_json(record.values)))


@dataclass(frozen=True)
class CaptionOptions:
    lines: str = "whole"
    encoding: str | None = None
    fields: tuple[str, ...] = DEFAULT_FIELDS


def field_of(image: ImageRef, prefix: str = "") -> str:
    if isinstance(image, bytes):
        return prefix + extension_of(image)
    return prefix + (image.suffix[1:].lower() if is_image(image.suffix) else "png")


def unless_empty(entry: Entry, text_suffices: bool) -> Entry:
    """Without an image, a record must be a conversation, or a text that was not meant for one."""
    if entry.images or entry.problem or not isinstance(record := entry.record, dict):
        return entry
    names_image = any(isinstance(value, str) and is_image(value) for value in record.values())
    is_text = text_suffices and record.get("text") and not names_image
    return (
        entry if is_text or _teaches_without_caption(record) else replace(entry, problem=NO_IMAGE)
    )


def text_files(entry: Entry, options: CaptionOptions, needs_caption: bool) -> dict[str, bytes]:
    """Its `json`, and a `txt` if it has a caption. A record may serve a family without one."""
    if entry.problem:
        raise SkipSample(entry.problem)
    try:
        record = entry.record or {}
        if isinstance(record, Path):
            record = Normalizer(record.parent).renamed(parse_record(record.read_bytes()))
        text = {"txt": entry.caption_file.read_bytes()} if entry.caption_file else {}
    except OSError as error:
        raise SkipSample(f"{error.filename}: {error.strerror}") from None
    text = in_utf8(text, options.encoding) if options.encoding else text
    if entry.default_caption is not None and not text:
        record = {"text": entry.default_caption} | record  # the last of the caption keys
    record = {"source": entry.name} | record | _lists_in_cells(record)
    found = {"json": as_json(record)} | text
    roles = {key.partition(".")[0] for key in entry.images}
    if roles == {BEFORE, AFTER} and not record.get("instruction_list"):
        return _edit_files(record, text, options)
    if len(entry.images) != 1 and roles != {*columns.SIDES}:
        return found
    try:
        chosen, captions = _captions(record, text, options.fields, options.lines)
    except SkipSample as reason:  # such as for a `prompt` that is a list of messages
        is_optional = isinstance(reason, NoCaption) and not needs_caption
        if is_optional or _teaches_without_caption(record):
            return found
        raise
    if chosen != DEFAULT_FIELDS[0]:  # in training, that key would outrank the chosen ones
        record.pop(DEFAULT_FIELDS[0].removeprefix("json."), None)
    if not any(captions) and _teaches_without_caption(record):
        return found
    return {
        "txt": captions[0].encode(),
        "json": as_json(record | {"captions": captions}),
    }


def _teaches_without_caption(record: Mapping[str, Any]) -> bool:
    return any(
        value is not None and (key in columns.OF_TASKS or key.startswith("caption_"))
        for key, value in record.items()
    )


def _edit_files(
    record: dict[str, Any], text: dict[str, bytes], options: CaptionOptions
) -> dict[str, bytes]:
    """An instruction goes under no caption's key, where it would pass for a description."""
    fields = _INSTRUCTIONS if options.fields == DEFAULT_FIELDS else options.fields
    try:
        _, wordings = _captions(record, text, fields, options.lines)
    except NoCaption:
        raise SkipSample("it has no instruction, in a .txt file or in its record") from None
    if not any(wordings):
        raise SkipSample("its instruction is blank")
    rest = {key: value for key, value in record.items() if f"json.{key}" not in _INSTRUCTIONS}
    return {"json": as_json(rest | {"edited_prompt_list": wordings})}


def _captions(
    record: dict[str, Any], text: dict[str, bytes], fields: tuple[str, ...], lines: str
) -> tuple[str, list[str]]:
    chosen, captions = stated_captions(record, text, fields)
    if chosen == "txt" and lines != "whole":
        every = filter(None, map(str.strip, decode_text(text["txt"], "txt").split("\n")))
        captions = list(every)[: 1 if lines == "first" else None] or [""]
    return chosen, captions


def _lists_in_cells(record: Mapping[str, Any]) -> dict[str, Any]:
    cells = {key: record.get(key) for key in ("captions", "edited_prompt_list")}
    is_json = re.compile(r'[\[{]\s*"').match
    return {
        k: unpacked(cell) for k, cell in cells.items() if isinstance(cell, str) and is_json(cell)
    }
