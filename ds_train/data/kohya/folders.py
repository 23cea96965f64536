"""Folders named `N_words`, and whether N is a count of repeats or the index of a class."""

import glob
import logging
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from ds_train.data.kohya.subset import Subset
from ds_train.data.source_kinds import locate
from ds_train.data.sources import splits
from ds_train.data.sources.folders.kinds import ImageFolder
from ds_train.data.sources.folders.layouts import Folder, is_folder
from ds_train.data.sources.kind import SourcePath
from ds_train.errors import SourceError
from ds_train.recipe.data_schema import Source

logger = logging.getLogger(__name__)
_NUMBERED = re.compile(r"([0-9]+)_(.*[^\W\d_].*)", re.DOTALL)
_OF_SUBJECTS = re.compile(r"(img|image|train)\w*", re.IGNORECASE)
_OF_REGULARISATION = re.compile(r"reg(ulari[sz]ation)?([_-].*)?", re.IGNORECASE)
_OF_RESULTS = re.compile(r"(model|log|output|sample)s?", re.IGNORECASE)
_MOST_REPEATS = 1000  # a larger number is a year, a date or an id
_FEW_FOLDERS = 5


def read_folders(source: Source, detects: bool) -> list[Subset]:
    """Empty for any other source. Unless it `detects`, the source must state its layout."""
    is_stated = source.layout == "kohya"
    is_open = source.layout == "auto" and detects and source.recursive
    is_for_training = source.split in (None, splits.TRAIN, splits.ALL)
    if not (is_stated or (is_open and is_for_training)):
        return []
    roots = [] if source.path.startswith("builtin:") else SourcePath(source.path).folders
    if not is_stated and not (
        any(map(_may_have_subsets, roots)) and isinstance(locate(source), ImageFolder)
    ):
        return []
    subsets, others = list[Subset](), list[Path]()
    for root in roots:
        folder = Folder.of_source(root, source)
        if not is_stated and folder.layout("auto") in ("metadata", "pairs", "preferences"):
            return []
        own, unused = _subsets_in(folder)
        if source.ignore:
            own = _without_ignored(own, folder, source.ignore)
        subsets, others = subsets + own, others + unused
    if not is_stated and not (subsets and _are_repeats(source, roots, subsets, others)):
        return []
    for path in (*others[:1], *(each.path for each in subsets if not each.keys["repeats"])):
        logger.info(f"{path} is left out, as kohya's layout gives it no repeats.")
    return [each for each in subsets if each.keys["repeats"]]


def _may_have_subsets(root: Path) -> bool:
    """Quick, as most folders have none, and some hold millions of files."""
    inner = _folders_in(root)
    inner += [
        each for path in inner if _OF_SUBJECTS.fullmatch(path.name) for each in _folders_in(path)
    ]
    names = [path.name for path in (root, *inner)]
    return any(_NUMBERED.fullmatch(n) or _OF_REGULARISATION.fullmatch(n) for n in names)


def _subsets_in(folder: Folder) -> tuple[list[Subset], list[Path]]:
    """And the places of images that belong to none."""
    root = folder.path
    places = [Path(name) for name in dict.fromkeys(map(os.path.dirname, folder.images))]
    tops = {place.parts[0] for place in places if place.parts}
    if _NUMBERED.fullmatch(root.name) and not any(map(_NUMBERED.fullmatch, tops)):
        return [_subset(root, is_reg=False)], []
    has_both = all(any(map(kind.fullmatch, tops)) for kind in (_OF_SUBJECTS, _OF_REGULARISATION))
    subsets, others = dict[Path, Subset](), list[Path]()
    for place in places:
        top, inner, *_ = *place.parts, "", ""
        is_reg = bool(_OF_REGULARISATION.fullmatch(top))
        is_group = is_reg or _OF_SUBJECTS.fullmatch(top)
        if is_group and _NUMBERED.fullmatch(inner):
            subsets.setdefault(path := root / top / inner, _subset(path, is_reg))
        elif _NUMBERED.fullmatch(top) or (is_group and has_both and not inner):
            subsets.setdefault(root / top, _subset(root / top, is_reg))
        elif not _OF_RESULTS.fullmatch(top):
            others.append(root / place)
    return sorted(subsets.values(), key=lambda each: (each.is_reg, each.path)), others


def _without_ignored(subsets: list[Subset], kept: Folder, ignore: tuple[str, ...]) -> list[Subset]:
    """Patterns start at the root, which a subset no longer knows."""
    ignored = [kept.path / name for name in sorted({*Folder(kept.path).names} - {*kept.names})]

    def patterns(subset: Subset) -> tuple[str, ...]:
        names = (path.name for path in ignored if path.parent == subset.path)
        left = (name for name in names if not any(fnmatchcase(name, each) for each in ignore))
        return (*ignore, *map(glob.escape, left))

    return [each._replace(keys=each.keys | {"ignore": patterns(each)}) for each in subsets]


def _subset(path: Path, is_reg: bool) -> Subset:
    name = _NUMBERED.fullmatch(path.name)
    keys = {"repeats": int(name[1]), "default_caption": name[2]} if name else {"repeats": 1}
    return Subset(path, keys, is_reg)


def _are_repeats(
    source: Source, roots: list[Path], subsets: list[Subset], others: list[Path]
) -> bool:
    paths = [each.path for each in subsets if not each.is_reg]
    if not paths:
        return False
    if any(each.is_reg for each in subsets):
        meaning = "repeats"
    elif paths == roots:  # they may be a few of a dataset's classes
        beside = {each for parent in {p.parent for p in paths} for each in _folders_in(parent)}
        meaning = "indices" if _meaning(beside) == "indices" else _meaning(paths)
    else:
        by_parent = ([p for p in paths if p.parent == each] for each in {p.parent for p in paths})
        meanings = set(map(_meaning, by_parent))
        meaning = meanings.pop() if len(meanings) == 1 else "unclear"
    if meaning == "indices":
        return False
    if meaning == "repeats" and not others:
        return True
    doubt = f"the numbers of folders such as {paths[0].name} may be repeats, or indices of classes"
    if meaning == "repeats":
        doubt = f"{paths[0].name} has repeats, but kohya would leave out the images in {others[0]}"
    plain = "files" if Folder.of_source(roots[0], source).captioned else "folders"
    raise SourceError(
        f"{source.path}: {doubt}. To read it as kohya does, give the source 'layout: kohya'; to "
        f"take every image once, 'layout: {plain}'."
    )


def _meaning(paths: Iterable[Path]) -> Literal["repeats", "indices", "unclear"]:
    digits = [name[1] for path in paths if (name := _NUMBERED.fullmatch(path.name))]
    numbers = sorted(map(int, digits))
    if not digits or numbers[-1] > _MOST_REPEATS or any(re.match("0.", each) for each in digits):
        return "indices"
    is_counting = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    is_many = len(set(numbers)) == len(numbers) > _FEW_FOLDERS
    if is_counting and (numbers[0] == 0 or is_many):
        return "indices"
    may_count = is_counting and numbers[0] == 1 and len(numbers) > 1
    return "unclear" if may_count or is_many or numbers[0] == 0 else "repeats"


def _folders_in(path: Path) -> list[Path]:
    with os.scandir(path) as listing:
        return [Path(item) for item in listing if is_folder(item)]
