"""Finding a sample's captions among its text and JSON files."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ds_train.errors import SkipSample

# `txt` is a whole file; `json.NAME` is a key of the sample's JSON file. The first present is used.
DEFAULT_FIELDS = (
    "json.super_high_quality_caption",
    "json.captions",
    "txt",
    "json.caption",
    "json.prompt",
    "json.text",
)


class NoCaption(SkipSample):
    """None of the fields is there, not even a blank one."""


def file_of(field: str) -> str:
    return "json" if field.startswith("json.") else field


def find_captions(files: Mapping[str, bytes], fields: Sequence[str]) -> tuple[str, list[str]]:
    """The first of `fields` that has text, and its captions. Blank ones count if all are blank."""
    record = None
    blank_field = None
    for field in fields:
        if file_of(field) not in files:
            continue
        if field.startswith("json."):
            record = parse_record(files["json"]) if record is None else record
            if (key := field.removeprefix("json.")) not in record:
                continue
            captions = as_captions(record[key], field)
        else:
            captions = as_captions(decode_text(files[field], field), field)
        if captions:
            return field, captions
        blank_field = blank_field or field
    if blank_field is None:
        raise NoCaption(f"no caption in {', '.join(fields)}")
    return blank_field, [""]


def as_captions(value: Any, field: str) -> list[str]:
    """A string is one caption; a list, or the values of an object, are several."""
    if isinstance(value, dict):
        value = list(value.values())
    texts = [text for text in (value if isinstance(value, list) else [value]) if text is not None]
    if not all(isinstance(text, str) for text in texts):
        raise SkipSample(f"its caption in {field} is not text")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which no tokenizer takes
        raise SkipSample(f"its caption in {field} is not valid Unicode") from None
    return [text.replace("\r\n", "\n").strip() for text in texts if text.strip()]


def decode_text(data: bytes, field: str) -> str:
    try:
        text = data.decode("utf-8-sig")
        if "\0" not in text:  # UTF-16 without a byte-order mark would pass for UTF-8
            return text
    except UnicodeDecodeError:
        pass
    fix = "; set the source's 'encoding', or --encoding when packing" * _is_text_file(field)
    raise SkipSample(f"its .{field} file is not UTF-8 text{fix}")


def in_utf8(files: Mapping[str, bytes], encoding: str) -> dict[str, bytes]:
    """JSON is UTF-8 by definition, so only plain text files are converted."""
    converted = dict(files)
    for field in filter(_is_text_file, files):
        try:
            converted[field] = files[field].decode(encoding).encode()
        except UnicodeError:
            raise SkipSample(
                f"its .{field} file is not in the given 'encoding', {encoding}"
            ) from None
    return converted


def _is_text_file(field: str) -> bool:
    return field.rpartition(".")[2] in ("txt", "text", "caption")


def parse_record(data: bytes) -> dict[str, Any]:
    try:
        record = json.loads(decode_text(data, "json"))
    except json.JSONDecodeError as error:
        raise SkipSample(f"its .json file is not valid JSON: {error}") from None
    if not isinstance(record, dict):
        raise SkipSample("its .json file does not hold an object")
    return record
