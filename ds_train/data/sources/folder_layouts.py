"""What a folder of pictures holds, and where its captions are, judged by names alone."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ds_train.data.records.images import is_image
from ds_train.data.sources.pairs import AFTER, BEFORE, Group, is_pair, match_pairs
from ds_train.errors import UserError
from ds_train.recipe.schema import Layout

TEXTS = (".txt", ".caption")
_METADATA = ("metadata.jsonl", "metadata.csv")
_LISTS = (".jsonl", ".json", ".csv", ".tsv")
_UNSUPPORTED = (
    *(".heic", ".heif", ".jxl", ".jp2", ".svg", ".psd", ".exr", ".tga"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
)
_OF_SYSTEMS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")
_OF_RUNS = ("samples", "checkpoints", "tensorboard")
_HELD_OUT = ("test", "val", "valid", "validation", "dev", "eval")
# Names that say where pictures are kept, and not what they show.
_STORAGE = re.compile(
    rf"({'|'.join(_HELD_OUT)}|train(ing)?|(image|img|picture|photo|pic|file|jpe?g|png)s?|data(set)?"
    r"|raw|part|batch|n|[\W\d_])*",
    re.IGNORECASE,
)


class Folder:
    """Names are relative to it, and in the order of a walk through its sorted listings."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names = list(_walk(path, "", ()))
        self.pictures = [name for name in self.names if is_image(_ending(name))]

    def ending_in(self, *endings: str) -> list[str]:
        return [name for name in self.names if _ending(name) in endings]

    def beside(self, picture: str, *endings: str) -> str | None:
        """photo.jpg.txt, or photo.txt."""
        stems = (picture, posixpath.splitext(picture)[0])
        found = (self._by_stem.get((stem, ending)) for ending in endings for stem in stems)
        return next(filter(None, found), None)

    @cached_property
    def _by_stem(self) -> dict[tuple[str, str], str]:
        return {(posixpath.splitext(name)[0], _ending(name)): name for name in self.names}

    @cached_property
    def captioned(self) -> set[str]:
        return {name for name in self.pictures if self.beside(name, *TEXTS, ".json")}

    @cached_property
    def metadata(self) -> list[str]:
        return list(filter(_is_metadata, self.names))

    @cached_property
    def pairs(self) -> list[Group]:
        return match_pairs(self.pictures, self.ending_in(*TEXTS, ".json"))

    def unsupported(self) -> list[str]:
        """Pictures that cannot be decoded, and have no twin in a format that can."""
        stems = {posixpath.splitext(name)[0] for name in self.pictures}
        return [n for n in self.ending_in(*_UNSUPPORTED) if posixpath.splitext(n)[0] not in stems]

    def state(self) -> str:
        """Changes whenever a picture or a text about one is added, removed or written."""
        digest = hashlib.sha256()
        others = self.ending_in(*TEXTS, ".json", *_UNSUPPORTED)
        for name in (*self.pictures, *others, *self.metadata):
            try:
                status = os.stat(f"{self.path}/{name}")  # noqa: PTH116 (twice as fast)
                marks = f"{status.st_size} {status.st_mtime_ns}"
            except OSError:  # a link to nothing, which is named when it is read
                marks = ""
            digest.update(os.fsencode(f"{name}\0{marks}\0"))
        return digest.hexdigest()

    def layout(self, stated: Layout) -> Layout:
        if stated == "metadata" and not self.metadata:
            raise UserError(f"{self.path} has no {' or '.join(_METADATA)}, as its layout needs.")
        if stated == "pairs" and not any(map(is_pair, self.pairs)):
            raise UserError(
                f"{self.path} holds no pairs. Name them as source/a.png and target/a.png, or as "
                "a_source.png and a_target.png, with the instruction in a.txt."
            )
        if stated != "auto":
            return stated
        if self.metadata and 2 * len(self.captioned) <= len(self.pictures):
            return "metadata"
        pairs = [{*pair[BEFORE], *pair[AFTER]} for pair in self.pairs if is_pair(pair)]
        if 4 * sum(not pair <= self.captioned for pair in pairs) > len(self.pictures):
            return "pairs"
        return "folders" if self._is_sorted_by_subject() else "files"

    def layout_to_train(self, stated: Layout) -> Layout:
        layout = self.layout(stated)
        self.refuse_mixed_splits()
        if layout == "files" and not self.captioned:
            raise UserError(
                f"data.sources: no picture in {self.path} has a caption beside it, as a .txt or "
                f".json file of the same name.{self.hint()} To caption each with the name of its "
                "folder, give the source 'layout: folders'."
            )
        return layout

    def refuse_mixed_splits(self) -> None:
        tops = {name.partition("/")[0].lower(): name.partition("/")[0] for name in self.pictures}
        if "train" in tops and (held_out := [tops[top] for top in _HELD_OUT if top in tops]):
            raise UserError(
                f"{self.path} holds {held_out[0]}/ beside {tops['train']}/. Name one of them, such "
                f"as {self.path / tops['train']}."
            )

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
        if self.captioned or self._lists() or any(Path(n).stem in stems for n in self.pictures):
            return False
        parents = {posixpath.basename(posixpath.dirname(name)) for name in self.pictures} - {""}
        is_mostly_below = 2 * sum("/" in name for name in self.pictures) > len(self.pictures)
        return is_mostly_below and 2 * sum(map(_names_a_subject, parents)) > len(parents)


def holds_samples(path: Path) -> bool:
    names = _walk(path, "", ()) if os.path.isdir(path) else ()  # noqa: PTH112 (never raises)
    return any(is_image(_ending(name)) or _is_metadata(name) for name in names)


def _is_metadata(name: str) -> bool:
    return posixpath.basename(name).lower() in _METADATA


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
        # A link may lead to itself, for which only os.path does not raise.
        if os.path.isdir(item) if item.is_symlink() else item.is_dir():  # noqa: PTH112
            yield from _walk(folder / name, f"{prefix}{name}/", (*parents, real))
        elif not (is_run and name.endswith((".jsonl", ".json"))):
            yield prefix + name
