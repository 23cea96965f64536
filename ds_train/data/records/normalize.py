"""Takes the pictures out of a record, and gives its other columns our names."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.data.records import columns
from ds_train.data.records.images import in_numeric_order, is_image
from ds_train.errors import SkipSample, UserError

Picture = bytes | Path


@dataclass(frozen=True)
class Splitter:
    name: Path
    """What messages call the table."""
    root: Path
    columns: tuple[tuple[str, str], ...] = ()
    """Pairs of our name and the table's."""
    picture_columns: tuple[str, ...] = ()
    """Those whose pictures keep the column's name, as in `depth.png` or `video.0.png`."""
    declared: tuple[str, ...] = ()
    """The columns that a dataset states to be pictures."""

    def renamed(self, stored: dict[str, Any]) -> dict[str, Any]:
        origins = {ours: column_named(theirs, stored) or theirs for ours, theirs in self.columns}
        replaced = {*origins.values(), *columns.rivals(origins)}
        record = {name: value for name, value in stored.items() if name not in replaced}
        record |= {ours: stored.get(theirs) for ours, theirs in origins.items()}
        return record

    def split(self, renamed: dict[str, Any]) -> tuple[bytes, dict[str, Picture]]:
        """The rest of the record, as JSON, and its pictures by field."""
        record = dict(renamed)
        own = filter(None, (column_named(name, record) for name in self.picture_columns))
        named = {name: record.pop(name) for name in own}
        image_columns = self._image_columns(record, has_others=any(named.values()))
        given = [record.pop(column, None) for column in image_columns]
        values = _as_list(next(filter(None, given), [])) or _inline_images(record)
        pictures = _by_field([self._picture(value) for value in values if value])
        for name, value in named.items():
            listed = [self._picture(item) for item in _as_list(value) if item]
            pictures |= _by_field([each for item in listed for each in _frames(item)], f"{name}.")
        as_text = _as_text_or_ascii if self.picture_columns else _as_text
        return json.dumps(record, default=as_text).encode(), pictures

    def _image_columns(self, record: dict[str, Any], has_others: bool) -> list[str]:
        if mapped := [ours for ours, _ in self.columns if ours in columns.IMAGES]:
            return mapped
        if named := [name for name in columns.IMAGES if name in record]:
            return named
        declared = [name for name in self.declared if name not in self.picture_columns]
        if has_others:  # it needs no main picture, so only one that is beyond doubt is taken
            exists = os.path.isfile(self.root / str(record.get("file_name")))  # noqa: PTH113
            return declared if len(declared) == 1 else ["file_name"] * exists
        if len(declared) > 1:
            raise UserError(
                f"data.sources: {self.name} has several image columns ({', '.join(declared)}). "
                f"Choose one, as in columns: {{image: {declared[0]}}}."
            )
        return declared or ["file_name"] * is_image(str(record.get("file_name")))

    def _picture(self, value: Any) -> Picture:
        if isinstance(value, dict):  # how `datasets` stores one
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, bytes):
            return value
        if not isinstance(value, str) or "\0" in value:
            raise SkipSample("its image is neither a picture nor a path")
        if "://" in value or value.startswith("data:"):
            raise SkipSample("its image is a URL; download it, and give its path")
        return self.root / value.replace("\\", "/")


def _by_field(pictures: list[Picture], prefix: str = "") -> dict[str, Picture]:
    """Pictures are decoded by their content, so one extension serves for all."""
    if len(pictures) == 1:
        return {f"{prefix}png": pictures[0]}
    return {f"{prefix}{number}.png": picture for number, picture in enumerate(pictures)}


def _frames(picture: Picture) -> list[Picture]:
    """A folder stands for the pictures in it."""
    if isinstance(picture, bytes) or not os.path.isdir(picture):  # noqa: PTH112 (never raises)
        return [picture]
    names = [path.name for path in picture.glob("[!.]*") if is_image(path.name)]
    return [picture / name for name in in_numeric_order(sorted(names))] or [picture]


def read_picture(picture: Picture) -> bytes:
    try:
        return picture if isinstance(picture, bytes) else picture.read_bytes()
    except OSError as error:
        raise SkipSample(f"its image {picture!s} cannot be read: {error.strerror}") from None


def column_named(name: str, columns: Collection[str]) -> str | None:
    """A CSV file's columns are read in lower case."""
    return next((spelling for spelling in (name, name.lower()) if spelling in columns), None)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and re.match(r'\[\s*["\]]', value):  # in a CSV cell
        try:
            return json.loads(value)
        except json.JSONDecodeError:
            raise SkipSample("its list of images is not valid JSON") from None
    return value if isinstance(value, list) else [value]


def _inline_images(record: dict[str, Any]) -> list[Any]:
    """Pictures named inside messages, as in {"type": "image", "image": "cat.jpg"}."""
    messages = record.get("messages")
    return [
        next(filter(None, map(part.get, ("image", "path", "url", "image_url"))), None)
        for message in (messages if isinstance(messages, list) else [])
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        for part in message["content"]
        if isinstance(part, dict) and part.get("type") in ("image", "image_url")
    ]


def _as_text_or_ascii(value: Any) -> str | None:
    """COCO's masks are ASCII, but often stored as bytes."""
    return value.decode() if isinstance(value, bytes) and value.isascii() else _as_text(value)


def _as_text(value: Any) -> str | None:
    """For what JSON lacks: dates and decimals become text, and binary columns are left out."""
    return None if isinstance(value, bytes) else str(value)
