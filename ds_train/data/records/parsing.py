"""From a sample's bytes to text and records, within stated limits."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ds_train.errors import SkipSample
from ds_train.files import decode

MAX_RECORD_BYTES, MAX_DEPTH = 64 * 2**20, 64
TOO_LARGE = f"it is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
TOO_DEEP = f"it is nested more deeply than the limit of {MAX_DEPTH} levels"
SAVE_AGAIN = "; save that file again as UTF-8"
_CAPTION_FILES = ("txt", "text", "caption")
_LONGEST_LITERAL = 2**20  # Python's parser takes hundreds of bytes for each character
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""


class Spelled(float):
    """A number that was not written as Python would write it, such as 1.50."""

    text: str


def is_text(field: str) -> bool:
    return field.rpartition(".")[2].lower() in (*_CAPTION_FILES, "json")


def decode_text(data: bytes, field: str) -> str:
    if len(data) > MAX_RECORD_BYTES:
        raise SkipSample(TOO_LARGE)
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := decode(data)):  # UTF-16 without a byte-order mark would pass
            return text
    raise SkipSample(f"its .{field} file is not UTF-8 text{SAVE_AGAIN * _is_caption_file(field)}")


def in_utf8(files: Mapping[str, bytes], encoding: str) -> dict[str, bytes]:
    """JSON is UTF-8 by definition, so only plain text files are converted."""
    converted = dict(files)
    for field in filter(_is_caption_file, files):
        try:
            converted[field] = decode(files[field], encoding).encode()
        except UnicodeError:
            raise SkipSample(
                f"its .{field} file is not in the given 'encoding', {encoding}"
            ) from None
    return converted


def parse_record(data: bytes) -> dict[str, Any]:
    try:
        record = _parse_json(decode_text(data, "json"))
    except ValueError as error:
        raise SkipSample(f"its .json file is not valid JSON: {error}") from None
    if not isinstance(record, dict):
        raise SkipSample("its .json file does not hold an object")
    return record


def unpacked(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON text, or as pandas prints it."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError):
        return _parse_json(value)
    if len(value) <= _LONGEST_LITERAL:
        # NumPy prints no commas, and Python would then join the strings into one.
        spelled = re.sub(f"({_STRING})(\\s*(?=['\"]))?", _with_comma, value.strip())
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return json.loads(json.dumps(ast.literal_eval(spelled)))
    return value


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas writes it


def without_missing(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if not is_missing(value)}


def _is_caption_file(field: str) -> bool:
    return field.rpartition(".")[2] in _CAPTION_FILES


def _with_comma(string: re.Match[str]) -> str:
    return string[1] + "," * (string[2] is not None)


def _number(text: str) -> float:
    if repr(number := float(text)) != text:
        number = Spelled(text)
        number.text = text
    return number


_DECODER = json.JSONDecoder(parse_float=_number)


def _parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise SkipSample(TOO_DEEP) from None
    level = [value] if text.count("[") + text.count("{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        if not level:
            break
        lists = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for each in lists for item in each if isinstance(item, dict | list)]
    if level:
        raise SkipSample(TOO_DEEP)
    return value


class Member(NamedTuple):
    """One file of a sample."""

    offset: int
    """In a tar shard."""
    num_bytes: int
    width: int
    """Of the upright image; 0 if the file is not a readable image."""
    height: int
    checksum: int = 0
