"""Keeps a dataset's test and validation samples out of its training data, going by their names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from ds_train.errors import SourceError

T = TypeVar("T")
ALL, TRAIN = "all", "train"
FIX = "Give the source 'split: train', or 'split: all' to train on all of it."
_NAMES = {
    TRAIN: "train|training",
    "validation": "val|valid|validation|dev|eval|evaluation",
    "test": "test|testing",
}
_WORD = "|".join(f"(?P<{split}>{words})" for split, words in _NAMES.items())
_IN_A_NAME = re.compile(rf"(?<![a-z])(?:{_WORD})(?:set|data)?(?![a-z])", re.IGNORECASE)
# A folder of images may show a test tube, so only its whole name counts.
_A_FOLDER = re.compile(
    rf"(?:^|/)(?:(?:images?|imgs?|data)[ _-])?(?:{_WORD})[ _-]?(?:\d*|set|data|images?|imgs?)/",
    re.IGNORECASE,
)


def of_data_file(name: str) -> str:
    """Empty if the name states no split, as with the two below."""
    return _split_in(_IN_A_NAME.search(name))


def of_sample(key: str) -> str:
    return _split_in(_A_FOLDER.search(key))


def of_record(record: Mapping[str, Any]) -> str:
    return _split_in(_IN_A_NAME.fullmatch(str(record.get("split"))))


def wanted(split: str | None) -> str:
    """Empty where nothing is to be left out."""
    if split is None or split == ALL:
        return ""
    if not (found := _split_in(_IN_A_NAME.fullmatch(split))):
        raise SourceError(f"split: choose from {', '.join((*_NAMES, ALL))}.")
    return found


def is_named_for(split: str, path: object) -> bool:
    return any(match.lastgroup == split for match in _IN_A_NAME.finditer(str(path)))


def in_split(items: Sequence[T], labels: Sequence[str], split: str | None) -> list[T]:
    """What has no label is training data, unless nothing has one: then its rows may tell."""
    if not ((own := wanted(split)) and any(labels)):
        return list(items)
    if not (kept := [i for i, label in zip(items, labels, strict=True) if (label or TRAIN) == own]):
        raise SourceError(f"none of a source's files is of its split '{split}'.")
    return kept


def refuse_mixed(
    examples: Mapping[str, str], source: object, fix: str = FIX, key: str = "data.sources"
) -> None:
    """`examples` has a name for each label that was found."""
    if len({label or TRAIN for label in examples}) > 1:
        split = "test" if "test" in examples else "validation"
        raise SourceError(
            f"{source} holds {split} data among the rest, such as {examples[split]}. {fix}", key
        )


def _split_in(match: re.Match[str] | None) -> str:
    return str(match.lastgroup) if match else ""
