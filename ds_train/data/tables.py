"""A table's row as a sample like a shard's: a `json` file, and a file for each picture."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from ds_train.data import columns
from ds_train.data.captions import parse_record
from ds_train.data.images import in_numeric_order, is_image
from ds_train.data.record_files import SCHEMA
from ds_train.errors import SkipSample, UserError

Picture = bytes | Path


@dataclass(frozen=True)
class Table:
    name: Path
    """What messages call it."""
    file: Path
    """In Arrow's stream format, as `datasets` keeps its tables."""
    root: Path
    columns: tuple[tuple[str, str], ...] = ()
    """Pairs of our name and the table's."""
    first_row: int = 0
    """How many rows the earlier files of its dataset hold."""
    picture_columns: tuple[str, ...] = ()
    """Those whose pictures keep the column's name, as in `depth.png` or `video.0.png`."""

    @property
    def num_rows(self) -> int:
        return _open(self.file).rows.num_rows

    def key(self, row: int) -> str:
        rows = _open(self.file).rows
        return (
            rows["place"][row].as_py() if rows.schema == SCHEMA else f"row {self.first_row + row}"
        )

    def stored_record(self, row: int) -> dict[str, Any]:
        rows, features = _open(self.file)
        (record,) = rows.slice(row, 1).to_pylist()
        if rows.schema == SCHEMA:
            return parse_record(record["record"])
        return _decoded(record, features)

    def split_record(self, stored: dict[str, Any]) -> tuple[bytes, dict[str, Picture]]:
        """The record under our names, as JSON, and its pictures by field."""
        origins = {ours: column_named(theirs, stored) or theirs for ours, theirs in self.columns}
        replaced = {*origins.values(), *columns.rivals(origins)}
        record = {name: value for name, value in stored.items() if name not in replaced}
        record |= {ours: stored.get(theirs) for ours, theirs in origins.items()}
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
        features = _open(self.file).features
        declared = [name for name, kind in features.items() if _kind(_item(kind)) == "Image"]
        declared = [name for name in declared if name not in self.picture_columns]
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


class Row(NamedTuple):
    table: Table
    number: int

    def read(self, fields: Collection[str]) -> dict[str, bytes]:
        record, pictures = self.table.split_record(self.table.stored_record(self.number))
        wanted = {field: picture for field, picture in pictures.items() if field in fields}
        return {"json": record} | {field: read_picture(each) for field, each in wanted.items()}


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


class _Opened(NamedTuple):
    rows: pa.Table
    features: dict[str, Any]


@lru_cache(maxsize=512)
def _open(file: Path) -> _Opened:
    try:
        with pa.memory_map(str(file)) as mapped:
            rows = pa.ipc.open_stream(mapped).read_all()
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{file} is missing or damaged: {error}") from None
    described = json.loads((rows.schema.metadata or {}).get(b"huggingface", "{}"))
    return _Opened(rows, described.get("info", {}).get("features") or {})


def _kind(feature: Any) -> Any:
    return feature.get("_type") if isinstance(feature, dict) else None


def _item(feature: Any) -> Any:
    """What a list holds. Releases of `datasets` describe lists in several ways."""
    if isinstance(feature, list):
        return feature[0]
    return feature["feature"] if _kind(feature) in ("List", "LargeList", "Sequence") else feature


def _decoded(value: Any, feature: Any) -> Any:
    """Class numbers become their names, and JSON text its value. Pictures stay encoded."""
    if _kind(feature := _item(feature)) == "Value" or not feature:
        return value
    if isinstance(value, list):
        return [_decoded(item, feature) for item in value]
    if isinstance(value, dict):
        return {name: _decoded(item, feature.get(name)) for name, item in value.items()}
    if _kind(feature) == "ClassLabel" and isinstance(value, int):
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    return json.loads(value) if _kind(feature) == "Json" and value else value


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
