"""Matches images by name, and with their text: the two sides of an edit, or of a preference."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ds_train.data.records.columns import SIDES
from ds_train.data.records.images import is_image

BEFORE, AFTER, WORDS = "src_img", "edited_img", "instruction"
_WORDS_OF_ROLE = {
    BEFORE: "source|src|before|input|original|control",
    AFTER: "target|tgt|after|output|edited",
    WORDS: "instruction|prompt|caption",
}
_ROLE = "(?:{})s?(?:[_ -]?(?:image|img)s?)?".format(
    "|".join(f"(?P<{role}>{words})" for role, words in _WORDS_OF_ROLE.items())
)
_FOLDER = re.compile(rf"(?:^|(?<=/)){_ROLE}/", re.IGNORECASE)
_ENDING = re.compile(rf"(?:^|(?<=/)|[._ -]){_ROLE}$", re.IGNORECASE)
_BEGINNING = re.compile(rf"(?:^|(?<=/)){_ROLE}[._ -](?=[^/]+$)", re.IGNORECASE)
_COLUMN = re.compile(rf"{_ROLE}(?:_path|_file_name)?", re.IGNORECASE)

_RANK = re.compile(
    r"(?:^|(?<=/))(?:(?P<chosen>chosen)|(?P<rejected>rejected)"
    r"|(?P<instruction>prompts?|captions?))/",
    re.IGNORECASE,
)

Group = dict[str, list[str]]  # file names by role


def match_pairs(images: list[str], texts: list[str]) -> list[Group]:
    """By whichever way of naming gives the most pairs. A group may lack a role, or repeat one."""
    ways = [pattern.search for pattern in (_FOLDER, _ENDING, _BEGINNING)]
    search = max(ways, key=lambda way: sum(map(is_pair, _grouped(images, way).values())))
    groups, wordings = _grouped(images, search), _grouped(texts, search)
    for key, group in groups.items():
        beside = wordings.get(key, {})
        group[WORDS] = [name for role in (WORDS, AFTER, BEFORE) for name in beside.get(role, [])]
    return [group for group in groups.values() if BEFORE in group or AFTER in group]


def match_implied_pairs(images: list[str], texts: list[str]) -> list[Group]:
    """Where only one side's name states its role, as with `control/a.png` and `images/a.png`."""

    def key_and_role(name: str) -> tuple[str, str]:
        stem = posixpath.splitext(name)[0]
        if match := _ENDING.search(own := posixpath.basename(stem)):
            return own[: match.start()], str(match.lastgroup)
        match = _FOLDER.search(re.sub("conditioning", "control", stem, flags=re.IGNORECASE))
        return own, str(match.lastgroup) if match else WORDS

    groups: dict[str, Group] = defaultdict(dict)
    for name in images:
        key, role = key_and_role(name)
        groups[key].setdefault(role, []).append(name)
    for group in groups.values():
        if (plain := group.pop(WORDS, None)) and group:
            group.setdefault(BEFORE if AFTER in group else AFTER, []).extend(plain)
        group[WORDS] = []
    for name in texts:
        groups.get(key_and_role(name)[0], {WORDS: []})[WORDS].append(name)
    return [group for group in groups.values() if BEFORE in group or AFTER in group]


def match_ranked(images: list[str], texts: list[str]) -> list[Group]:
    """As `chosen/a.png` and `rejected/a.png`, with `a.txt` beside one or above them."""
    groups, wordings = _grouped(images, _RANK.search), _grouped(texts, _RANK.search)
    for key, group in groups.items():
        beside = wordings.get(key, {})
        group[WORDS] = [name for role in (WORDS, *SIDES) for name in beside.get(role, [])]
    return [group for group in groups.values() if not group.keys().isdisjoint(SIDES)]


def is_pair(group: Group, roles: tuple[str, ...] = (BEFORE, AFTER)) -> bool:
    return all(len(group.get(role, ())) == 1 for role in roles)


def with_pair_columns(record: Mapping[str, Any]) -> dict[str, Any]:
    """Renames such columns as `source` and `target`, if they are one of each and hold images."""
    roles = {
        name: str(match.lastgroup)
        for name, value in record.items()
        if (match := _COLUMN.fullmatch(name)) and match.lastgroup != WORDS
        if isinstance(value, dict | bytes) or (isinstance(value, str) and is_image(value))
    }
    if sorted(roles.values()) != sorted((BEFORE, AFTER)):
        return dict(record)
    return {roles.get(name, name): value for name, value in record.items()}


def _grouped(
    names: Iterable[str], search: Callable[[str], re.Match[str] | None]
) -> dict[str, Group]:
    """By what remains of a name without its role and its extension."""
    groups: dict[str, Group] = defaultdict(dict)
    for name in names:
        stem = posixpath.splitext(name)[0]
        if not is_image(name) and is_image(posixpath.splitext(stem)[1]):  # photo.jpg.txt
            stem = posixpath.splitext(stem)[0]
        match = search(stem)
        key = stem[: match.start()] + stem[match.end() :] if match else stem
        groups[key].setdefault(str(match.lastgroup) if match else WORDS, []).append(name)
    return groups
