"""Records that are tokenised already."""

from typing import Any, NamedTuple

import numpy as np

from ds_train.data.records import columns
from ds_train.data.records.parsing import unpacked
from ds_train.errors import SkipSample

IGNORED_LABEL = -100


class Tokens(NamedTuple):
    ids: np.ndarray  # [length], int64
    supervised: np.ndarray  # [length], bool: the tokens that the model learns to write


def ready_made_tokens(record: dict[str, Any]) -> Tokens:
    ids = _whole_numbers(record, "input_ids")
    supervised = np.ones(len(ids), bool)
    if "labels" in record:
        labels = _whole_numbers(record, "labels")
        supervised = labels != IGNORED_LABEL
        if len(labels) != len(ids) or (labels != ids)[supervised].any():
            raise SkipSample(f"each of its labels must be the id at that place, or {IGNORED_LABEL}")
    elif key := next((key for key in columns.PROMPT_LENGTHS if key in record), None):
        length = _whole_numbers(record, key)
        if len(length) != 1 or length[0] < 0:
            raise SkipSample(f"its '{key}' is not one length")
        supervised[: length[0]] = False
    for mask in columns.ANSWER_MASKS:
        supervised &= _mask(record, mask, len(ids))
    is_real = _mask(record, "attention_mask", len(ids))
    return Tokens(ids[is_real], supervised[is_real])


def _mask(record: dict[str, Any], key: str, length: int) -> np.ndarray:
    mask = _whole_numbers(record, key) != 0 if key in record else np.ones(length, bool)
    if len(mask) != length:
        raise SkipSample(f"its '{key}' is not as long as its input_ids")
    return mask


def _whole_numbers(record: dict[str, Any], key: str) -> np.ndarray:
    value = unpacked(record[key])
    value = int(value) if isinstance(value, str) and value.isdecimal() else value  # a CSV cell
    numbers = value if isinstance(value, list) else [value]
    if not all(isinstance(number, int) and abs(number) < 2**63 for number in numbers):
        raise SkipSample(f"its '{key}' does not hold whole numbers")
    return np.array(numbers, np.int64)
