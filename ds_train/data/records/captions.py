"""Finding a sample's captions among its text and JSON files."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ds_train.data.records.parsing import decode_text, parse_record, unpacked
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
SIDE_OF_AN_EDIT = re.compile(
    r"((source|src|input|target|tgt|output|conditioning)_(image|img)"
    r"|(control|edited|before|after)(_image|_img)?)(_path|_file_name)?"
)


IS_A_PAIR = (
    "it is preference data, with 'chosen' and 'rejected'; give the recipe a 'preference' section"
)


class NoCaption(SkipSample):
    """None of the fields is there, not even a blank one."""


def file_of(field: str) -> str:
    return "json" if field.startswith("json.") else field


def find_captions(files: Mapping[str, bytes], fields: Sequence[str]) -> tuple[str, list[str]]:
    """The first of `fields` that has text, and its captions. Blank ones count if all are blank."""
    is_read = "json" in files and "json" in map(file_of, fields)
    record = parse_record(files["json"]) if is_read else {}
    _refuse_other_uses(record)
    field, captions = stated_captions(record, files, fields)
    if "caption" in field and isinstance(listed := unpacked(captions[0]), list | dict):
        texts = listed.values() if isinstance(listed, dict) else listed
        if len(captions) == 1 and all(isinstance(text, str) for text in texts):
            return field, as_captions(listed, field) or [""]
    return field, captions


def stated_captions(
    record: Mapping[str, Any], files: Mapping[str, bytes], fields: Sequence[str]
) -> tuple[str, list[str]]:
    """As `find_captions`, but without judging the record, or reading a list out of a text."""
    blank_field = None
    for field in fields:
        if field.startswith("json.") and (key := field.removeprefix("json.")) in record:
            captions = as_captions(record[key], field)
        elif field in files:
            captions = as_captions(decode_text(files[field], field), field)
        else:
            continue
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


def _refuse_other_uses(record: Mapping[str, Any]) -> None:
    """The text of such a record does not describe its image."""
    if record.get("chosen") and record.get("rejected"):
        raise SkipSample(IS_A_PAIR)
    for key, value in record.items():
        is_file = isinstance(value, str) and re.fullmatch(r"[^:]+\.\w{3,4}", value)
        is_stored = isinstance(value, dict) and "bytes" in value
        if (is_file or is_stored) and SIDE_OF_AN_EDIT.fullmatch(key):
            raise SkipSample(
                f"its '{key}' makes it an edit; with the source's 'columns', name its src_img and "
                "edited_img, or the one image that its text describes"
            )
