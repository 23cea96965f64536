"""A table's or a metadata file's record under our names, with its images taken out."""

import base64
import binascii
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.data.records import columns
from ds_train.data.records.captions import SIDE_OF_AN_EDIT
from ds_train.data.records.images import in_numeric_order, is_image
from ds_train.data.records.pairs import with_pair_columns
from ds_train.data.records.parsing import Spelled, unpacked
from ds_train.errors import FilteredOut, SkipSample, SourceError, suggest

ImageRef = bytes | Path
IMAGE_PARTS = ("image", "image_url", "input_image")
IS_A_URL = "its image is a URL; download it, and give its path"
_IMAGE_ENDINGS = ("", "_image", "_img", "_path", "_file_name")
_MARK = "\udfff"  # which no valid text holds
_MARKED_NUMBER = re.compile(r'"\\udfff([-+.\deE]+)"')
_BASE64 = re.compile(r"data:[^,]*;base64,(.*)|([A-Za-z0-9+/\s]{80,}={0,2})", re.DOTALL)
_WHERE_IN_A_PART = (
    "bytes",
    "image",
    "path",
    "url",
    "image_url",
    "value",
    "base64",
    "source",
    "data",
)


class Record(NamedTuple):
    values: dict[str, Any]
    images: dict[str, ImageRef]
    """By field: `png` for a lone image, `0.png` and `1.png` for several, or `depth.png`. They are
    decoded by their content, so one extension serves for all."""
    name: str = ""
    """The path of its main image, as the record has it."""


@dataclass(frozen=True)
class Normalizer:
    root: Path
    """Where image paths start."""
    columns: tuple[tuple[str, str], ...] = ()
    """Pairs of our name and the table's."""
    named: tuple[str, ...] = ()
    """The columns whose images keep the column's name, as in `depth.png` or `video.0.png`."""

    def split(self, stored: Mapping[str, Any], declared: Collection[str] = ()) -> Record:
        """`declared` are the columns that a dataset states to be images."""
        record = self.renamed(stored)
        ranked = self._take_ranked_images(record)
        declared = [name for name in declared if name in record]
        paths = (record.get(key) for key in self._mapped_images() or columns.NAMES)
        path = next((each for each in paths if isinstance(each, str)), "")
        if not declared and _names_an_image(path) and (name := self._lone_path(record)):
            return Record(record, {"png": self._path(name), **ranked}, name)
        named: Iterable[str] = self.named
        if not any(record.get(key) for key in columns.IMAGES):
            record = with_pair_columns(record)
            declared = [name for name in declared if name in record]
            named = (*named, *columns.OF_EDITS, *_several_file_names(record, self.named))
        own = filter(None, (column_named(name, record) for name in named))
        others = {name: record.pop(name) for name in dict.fromkeys(own)}
        main = self._main_columns(record, declared, has_others=any(others.values()))
        given = [record.pop(column) for column in main if column in record]
        values = _as_list(next(filter(None, given), [])) or _inline_images(record)
        images = _by_field([self._image(value) for value in values if value]) | ranked
        for name, value in others.items():
            listed = [self._image(item) for item in _as_list(value) if item]
            images |= _by_field([each for item in listed for each in _frames(item)], f"{name}.")
        return Record(record, images, path if images and not _BASE64.fullmatch(path) else "")

    def renamed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """What the user has chosen hides the columns that could be read in its place."""
        origins = {ours: column_named(theirs, stored) or theirs for ours, theirs in self.columns}
        hidden = {*origins.values(), *columns.rivals(origins)}
        if "chosen" in hidden and origins.keys().isdisjoint(columns.SIDES):
            hidden |= set(columns.PREFERENCES)
        if not origins.keys().isdisjoint(columns.IMAGES):
            hidden |= set(filter(SIDE_OF_AN_EDIT.fullmatch, stored)) - set(self.named)
        record = {name: value for name, value in stored.items() if name not in hidden}
        return record | {ours: stored.get(theirs) for ours, theirs in origins.items()}

    def _take_ranked_images(self, record: dict[str, Any]) -> dict[str, ImageRef]:
        """Those of a preference pair, unless the user has chosen one image."""
        spellings = [[side + end for side in columns.SIDES] for end in _IMAGE_ENDINGS]
        if "label_0" in record and not self._mapped_images():  # Pick-a-Pic's
            spellings.append(["jpg_0", "jpg_1"])
        for names in spellings:
            if all(self._holds_image(record.get(name)) for name in names):
                if names[0] == "jpg_0" and str(record["label_0"]) not in ("1", "1.0"):
                    if str(record["label_0"]) not in ("0", "0.0"):
                        raise FilteredOut("its 'label_0' prefers neither image")
                    names.reverse()
                images = (self._image(record.pop(name)) for name in names)
                return dict(zip((f"{side}.png" for side in columns.SIDES), images, strict=True))
        return {}

    def _holds_image(self, value: Any) -> bool:
        """And no answer, which may end with a file's name too."""
        if isinstance(value, str):
            is_name = _names_an_image(value) and (" " not in value or self._exists(value))
            return is_name or value.startswith("data:image/")
        return isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)

    def _lone_path(self, record: dict[str, Any]) -> str:
        is_stored = any(not isinstance(record.get(key), str | None) for key in columns.IMAGES)
        others = (column_named(name, record) or name for name in ("images", *self.named))
        if is_stored or any(map(record.get, others)):
            return ""
        keys = self._mapped_images() or columns.PATHS
        names = {key: record[key] for key in keys if _names_an_image(record.get(key))}
        is_task = any(record.get(key) for key in columns.OF_TASKS)
        if len(set(names.values())) > 1 or (is_task and "path" in names):  # it may be provenance
            found = {key: name for key, name in names.items() if self._exists(name)}
            names = found or {key: name for key, name in names.items() if key != "path"}
        if record.get("image") and "image" not in names and "image" in keys:
            return next(filter(self._exists, names.values()), "")
        return next(iter(names.values()), "")

    def _main_columns(
        self, record: dict[str, Any], declared: list[str], has_others: bool
    ) -> list[str]:
        if usual := self._mapped_images() or [name for name in columns.IMAGES if name in record]:
            return usual
        declared = [name for name in declared if name in record]
        if has_others:  # it needs no main image, so only one that is beyond doubt is taken
            exists = self._exists(str(record.get("file_name")))
            return declared if len(declared) == 1 else ["file_name"] * exists
        if len(declared) > 1:
            raise SourceError(
                f"a dataset has several image columns ({', '.join(declared)}). "
                f"Choose one, as in columns: {{image: {declared[0]}}}."
            )
        return declared or ["file_name"] * is_image(str(record.get("file_name")))

    def _mapped_images(self) -> list[str]:
        return [ours for ours, _ in self.columns if ours in columns.IMAGES]

    def _path(self, name: str) -> Path:
        return self.root / name.replace("\\", "/")

    def _exists(self, name: str) -> bool:
        return os.path.isfile(self._path(name))  # noqa: PTH113 (never raises)

    def _image(self, value: Any) -> ImageRef:
        while isinstance(value, dict):  # as `datasets` stores one, or a message's part
            value = next(filter(None, map(value.get, _WHERE_IN_A_PART)), None)
        if isinstance(value, bytes):
            return value
        if not isinstance(value, str) or "\0" in value:
            raise SkipSample("its image cell holds neither an image nor a path")
        if (encoded := _BASE64.fullmatch(value)) and not self._exists(value):
            try:
                return base64.b64decode(encoded[1] or encoded[2] or "")
            except (binascii.Error, ValueError):
                raise SkipSample("its image is neither valid base64 nor a file") from None
        if "://" in value or value.startswith("data:"):
            raise SkipSample(IS_A_URL)
        return self._path(value)


def as_json(record: Mapping[str, Any]) -> bytes:
    """A number that stands for a text keeps its spelling, which `json` alone would change."""
    marked = {key: _marked(key, value) for key, value in record.items()}
    return _MARKED_NUMBER.sub(r"\1", json.dumps(marked, default=_as_text)).encode()


def column_named(name: str, columns: Collection[str]) -> str | None:
    """A CSV file's columns are read in lower case."""
    return next((spelling for spelling in (name, name.lower()) if spelling in columns), None)


def check_columns(
    mapped: Mapping[str, str], table: object, records: Iterable[Mapping[str, Any]]
) -> None:
    found: dict[str, None] = {}
    for record in records:
        found |= dict.fromkeys(record)
        if all(column_named(theirs, found) for theirs in mapped.values()):
            return
    for ours, theirs in mapped.items():
        if found and not column_named(theirs, found):
            raise SourceError(
                f"columns.{ours}: {table} has no column '{theirs}'. " + suggest(theirs, found)
            )


def _marked(key: str, value: Any) -> Any:
    if key not in columns.OF_TEXT:
        return value
    if isinstance(value, list):
        return [_marked(key, item) for item in value]
    if isinstance(value, dict):
        return {name: _marked(name, item) for name, item in value.items()}
    return _MARK + value.text if isinstance(value, Spelled) else value


def _is_file_name(value: Any) -> bool:
    return _names_an_image(value) and "://" not in value


def _names_an_image(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value and "." in value and is_image(value)


def _several_file_names(record: dict[str, Any], named: Collection[str]) -> list[str]:
    """Each such key becomes a part of a file's name. One alone could be anything."""
    keys = [key for key, value in record.items() if key.isidentifier() and _is_file_name(value)]
    keys = [key for key in keys if key not in (*columns.QUESTIONS, *columns.ANSWERS)]
    main = "file_name" if any(column_named(name, keys) for name in named) else None
    return [key for key in keys if key != main] if len(keys) > 1 else []


def _by_field(images: list[ImageRef], prefix: str = "") -> dict[str, ImageRef]:
    if len(images) == 1:
        return {f"{prefix}png": images[0]}
    return {f"{prefix}{number}.png": image for number, image in enumerate(images)}


def _frames(image: ImageRef) -> list[ImageRef]:
    """A folder stands for the images in it."""
    if isinstance(image, bytes) or not os.path.isdir(image):  # noqa: PTH112 (never raises)
        return [image]
    names = [path.name for path in image.glob("[!.]*") if is_image(path.name)]
    return [image / name for name in in_numeric_order(sorted(names))] or [image]


def _as_list(value: Any) -> list[Any]:
    is_listed = isinstance(value, str) and re.match(r"""\[\s*["'\]]""", value)
    if is_listed and not isinstance(value := unpacked(value), list):
        raise SkipSample("its list of images is not valid JSON")
    return value if isinstance(value, list) else [value]


def _inline_images(record: dict[str, Any]) -> list[Any]:
    """Those named inside messages, as in {"type": "image", "image": "cat.jpg"}."""
    lists = (unpacked(record.get(key)) for key in (*columns.MESSAGE_LISTS, "prompt", "chosen"))
    return [
        part
        for message in next((each for each in lists if isinstance(each, list)), [])
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        for part in message["content"]
        if isinstance(part, dict) and part.get("type") in IMAGE_PARTS
        if any(map(part.get, _WHERE_IN_A_PART))
    ]


def _as_text(value: Any) -> str | None:
    """For what JSON lacks. COCO's masks are ASCII, but often stored as bytes. Other binary columns
    are left out, and dates and decimals become text."""
    if isinstance(value, bytes):
        return value.decode() if value.isascii() else None
    return str(value)
