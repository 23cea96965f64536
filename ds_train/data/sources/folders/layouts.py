"""What a folder of images holds, and where its captions are, judged by names alone."""

import glob
import hashlib
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Self

from ds_train.data.records.columns import SIDES
from ds_train.data.records.images import is_image
from ds_train.data.records.pairs import (
    AFTER,
    BEFORE,
    Group,
    is_pair,
    match_implied_pairs,
    match_pairs,
    match_ranked,
)
from ds_train.data.sources import splits
from ds_train.errors import UserError
from ds_train.recipe.data_schema import FolderLayout, Source

TEXTS = (".txt", ".caption")
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.json", "metadata.tsv")
_LISTS = (".jsonl", ".json", ".csv", ".tsv")
_OTHER_LISTS = (".txt", ".ndjson", ".parquet", ".xlsx", ".xls", ".ods", ".xml", ".pkl")
_UNSUPPORTED = (
    *(".jxl", ".jp2", ".svg", ".psd", ".exr", ".tga"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
_OF_SYSTEMS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")
_MAY_RANK = ("auto", "preferences")
_OF_RUNS = ("samples", "checkpoints", "tensorboard")
_OTHER_SPLITS = ("test", "val", "valid", "validation", "dev", "eval")
# Names that say where images are kept, and not what they show.
_STORAGE = re.compile(
    rf"({'|'.join(_OTHER_SPLITS)}|train(ing)?|(image|img|picture|photo|pic|file|jpe?g|png)s?|data(set)?"
    r"|raw|part|batch|n|[\W\d_])*",
    re.IGNORECASE,
)


class Folder:
    """Names are relative to it, and in the order of a walk through its sorted listings."""

    def __init__(
        self,
        path: Path,
        ignore: Sequence[str] = (),
        split: str | None = None,
        caption_extension: str | None = None,
        recursive: bool = True,
    ) -> None:
        self.path, self._extension = path, caption_extension
        names = (
            name
            for name in _walk(path, "", ())
            if not any(fnmatchcase(name.lower(), pattern.lower()) for pattern in ignore)
        )
        wanted = splits.wanted(split)
        self.names = [n for n in names if not wanted or splits.of_sample(n) in ("", wanted)]
        deeper = [] if recursive else [name for name in self.names if "/" in name]
        self.deeper_images = [name for name in deeper if is_image(_ending(name))]
        """Those that it leaves out, as it is not recursive."""
        self.names = [name for name in self.names if recursive or "/" not in name]
        self.images = [name for name in self.names if is_image(_ending(name))]

    @classmethod
    def of_source(cls, path: Path, source: Source) -> Self:
        """Without its masks, if they lie inside it."""
        ignore, masks = source.ignore, source.mask_folder
        if masks and (inner := Path(masks).resolve()).is_relative_to(path.resolve()):
            ignore += (f"{glob.escape(inner.relative_to(path.resolve()).as_posix())}/*",)
        return cls(path, ignore, source.split, source.caption_extension, source.recursive)

    def ending_in(self, *endings: str) -> list[str]:
        return [name for name in self.names if _ending(name) in endings]

    def beside(self, image: str, *endings: str) -> str | None:
        """photo.jpg.txt, or photo.txt."""
        stems = (image, posixpath.splitext(image)[0])
        found = (self._by_stem.get((stem, ending)) for ending in endings for stem in stems)
        return next(filter(None, found), None)

    def caption_files(self, image: str) -> tuple[str | None, str | None]:
        """Its text, and its record."""
        if not self._extension:
            return self.beside(image, *TEXTS), self.beside(image, ".json")
        inner, _, last = f".{self._extension.lstrip('.')}".rpartition(".")  # as in .wd14.txt
        names = (posixpath.splitext(image)[0] + inner, image + inner)
        found = next(
            filter(None, (self._by_stem.get((n, f".{last.lower()}")) for n in names)), None
        )
        return (None, found) if last.lower() == "json" else (found, None)

    @cached_property
    def _by_stem(self) -> dict[tuple[str, str], str]:
        return {(posixpath.splitext(name)[0], _ending(name)): name for name in self.names}

    @cached_property
    def captioned(self) -> set[str]:
        return {name for name in self.images if any(self.caption_files(name))}

    @cached_property
    def metadata(self) -> list[str]:
        return list(filter(_is_metadata, self.names))

    @cached_property
    def pairs(self) -> list[Group]:
        return match_pairs(self.images, self.ending_in(*TEXTS, ".json"))

    @cached_property
    def implied_pairs(self) -> list[Group]:
        return match_implied_pairs(self.images, self.ending_in(*TEXTS, ".json"))

    @cached_property
    def ranked(self) -> list[Group]:
        return match_ranked(self.images, self.ending_in(*TEXTS, ".json"))

    def unsupported(self) -> list[str]:
        """Images that cannot be decoded, and have no twin in a format that can."""
        stems = {posixpath.splitext(name)[0] for name in self.images}
        return [n for n in self.ending_in(*_UNSUPPORTED) if posixpath.splitext(n)[0] not in stems]

    def state(self) -> str:
        """Changes whenever an image or a text about one is added, removed or written."""
        digest = hashlib.sha256()
        others = self.ending_in(*TEXTS, ".json", *_UNSUPPORTED)
        if self._extension:
            others += filter(None, (file for n in self.images for file in self.caption_files(n)))
        for name in (*self.images, *self.deeper_images, *others, *self.metadata):
            try:
                status = os.stat(f"{self.path}/{name}")  # noqa: PTH116 (twice as fast)
                marks = f"{status.st_size} {status.st_mtime_ns}"
            except OSError:  # a link to nothing, which is named when it is read
                marks = ""
            digest.update(os.fsencode(f"{name}\0{marks}\0"))
        return digest.hexdigest()

    def layout(self, stated: FolderLayout) -> FolderLayout:
        if stated == "metadata" and not self.metadata:
            raise UserError(
                f"{self.path} has no {' or '.join(_METADATA[:2])}, as its layout needs."
            )
        if stated == "pairs" and not self.possible_pairs():
            raise UserError(
                f"{self.path} holds no pairs. Name them as source/a.png and target/a.png, or as "
                "a_source.png and a_target.png, with the instruction in a.txt."
            )
        num_ranked = sum(is_pair(each, SIDES) for each in self.ranked) if stated in _MAY_RANK else 0
        if stated == "preferences" and not num_ranked:
            raise UserError(
                f"{self.path} holds no preference pairs. Name them as chosen/a.png and "
                "rejected/a.png, with the prompt in a.txt."
            )
        if stated != "auto":
            return stated
        if 4 * num_ranked > len(self.images) and not self.metadata:
            return "preferences"
        return self.unranked_layout()

    def unranked_layout(self) -> FolderLayout:
        if self.metadata and 2 * len(self.captioned) <= len(self.images):
            return "metadata"
        pairs = [{*pair[BEFORE], *pair[AFTER]} for pair in self.pairs if is_pair(pair)]
        if 4 * sum(not pair <= self.captioned for pair in pairs) > len(self.images):
            return "pairs"
        return "folders" if self._is_sorted_by_subject() else "files"

    def refuse_a_guess(self, layout: FolderLayout, fix: str) -> None:
        """Where the layout that `auto` found could be wrong. `fix` has a place for another."""
        if layout in ("files", "folders") and 4 * len(pairs := self.possible_pairs()) > len(
            self.images
        ):
            (before,), (after,) = pairs[0][BEFORE], pairs[0][AFTER]
            raise UserError(
                f"{self.path}: its images pair up by name, as {before} and {after} do. If they are "
                f"edits, {fix.format('pairs')}; if not, {fix.format(layout)}."
            )
        lists = [name for name in self.ending_in(*_LISTS, *_OTHER_LISTS) if not _is_about(name)]
        if layout == "folders" and lists:
            raise UserError(
                f"{self.path / lists[0]} may hold the captions. If so, save it as metadata.csv or "
                f"metadata.jsonl, with a file_name column; to caption each image with the name of "
                f"its folder, {fix.format('folders')}."
            )

    def possible_pairs(self) -> list[Group]:
        return [*filter(is_pair, self.pairs)] or [*filter(is_pair, self.implied_pairs)]

    def splits(self) -> dict[str, str]:
        """An image of each."""
        return {splits.of_sample(name): name for name in self.images}

    def hint(self) -> str:
        lists = self._lists()
        return (
            f" If {self.path / lists[0]} holds the captions, give it as the source."
            if lists
            else ""
        )

    def _lists(self) -> list[str]:
        return [name for ending in _LISTS for name in self.ending_in(ending) if "/" not in name]

    def _is_sorted_by_subject(self) -> bool:
        """Not if the captions may be elsewhere: in a list, or in a folder of their own."""
        stems = {Path(name).stem for name in self.ending_in(*TEXTS)}
        if self.captioned or self._lists() or any(Path(n).stem in stems for n in self.images):
            return False
        parents = {posixpath.basename(posixpath.dirname(name)) for name in self.images} - {""}
        is_mostly_below = 2 * sum("/" in name for name in self.images) > len(self.images)
        return is_mostly_below and 2 * sum(map(_names_a_subject, parents)) > len(parents)


def holds_samples(path: Path) -> bool:
    names = _walk(path, "", ()) if os.path.isdir(path) else ()  # noqa: PTH112 (never raises)
    return any(is_image(_ending(name)) or _is_metadata(name) for name in names)


def is_folder(item: os.DirEntry[str]) -> bool:
    """A link may lead to itself, for which only os.path does not raise."""
    return os.path.isdir(item) if item.is_symlink() else item.is_dir()  # noqa: PTH112


def _is_metadata(name: str) -> bool:
    return posixpath.basename(name).lower() in _METADATA


def _is_about(name: str) -> bool:
    return bool(re.match("readme|licen[cs]e|copying|credits", posixpath.basename(name), re.I))


def _names_a_subject(folder: str) -> bool:
    return not _STORAGE.fullmatch(folder)


def _ending(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def _walk(folder: Path, prefix: str, parents: tuple[Path, ...]) -> Iterator[str]:
    if (real := folder.resolve()) in parents:  # a link back up the tree
        return
    with os.scandir(folder) as listing:
        items = {item.name: item for item in listing}
    is_run = "recipe.yaml" in items and (".job" in items or "metrics.jsonl" in items)
    for name, item in sorted(items.items()):
        if name.startswith(".") or name in _OF_SYSTEMS or (is_run and name in _OF_RUNS):
            continue
        if is_folder(item):
            yield from _walk(folder / name, f"{prefix}{name}/", (*parents, real))
        elif not (is_run and name.endswith((".jsonl", ".json"))):
            yield prefix + name
