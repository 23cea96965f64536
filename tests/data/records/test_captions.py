import json

import pytest

from ds_train.data.records.captions import DEFAULT_FIELDS, find_captions
from ds_train.errors import SkipSample


def as_json(**record):
    return {"json": json.dumps(record).encode()}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"txt": "\ufeffcafé\r\nat night\r\n".encode()}, ("txt", ["café\nat night"])),
        ({"txt": b" \n"}, ("txt", [""])),
        ({"txt": b""} | as_json(prompt="a"), ("json.prompt", ["a"])),
        ({"txt": b"a"} | as_json(captions=["a", " ", "b"]), ("json.captions", ["a", "b"])),
        (as_json(captions={"short": "a", "long": "b"}), ("json.captions", ["a", "b"])),
        (as_json(prompt=None), ("json.prompt", [""])),
        (
            as_json(prompt="a", super_high_quality_caption="b"),
            ("json.super_high_quality_caption", ["b"]),
        ),
    ],
)
def test_captions_are_found(files, expected):
    assert find_captions(files, DEFAULT_FIELDS) == expected


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"txt": "café".encode("cp1252")}, "not UTF-8"),
        ({"txt": "cafe".encode("utf-16-le")}, "not UTF-8"),
        ({"json": b"{"}, "not valid JSON"),
        ({"json": b"[]"}, "does not hold an object"),
        (as_json(caption=3), "is not text"),
        (as_json(caption="\ud83d"), "not valid Unicode"),
        (as_json(title="a"), "no caption in"),
    ],
)
def test_unusable_captions_give_their_reason(files, reason):
    with pytest.raises(SkipSample, match=reason):
        find_captions(files, DEFAULT_FIELDS)
