"""What a kind of source provides, and the `path` by which it is recognised."""

import glob
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from braceexpand import braceexpand

from ds_train.data.records.captions import DEFAULT_FIELDS
from ds_train.data.sources import splits
from ds_train.data.sources.reader import ShardReader
from ds_train.data.sources.remote import Url, matching
from ds_train.errors import SourceError, UserError
from ds_train.recipe.data_schema import FolderLayout, Source
from ds_train.recipe.names import HubName

MAX_EXPANDED = 1_000_000
TABLES = (".parquet", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
META_FILES = (".yaml", ".yml")


class SourcePath:
    """A source's `path`, with its braces and wildcards expanded on demand."""

    def __init__(self, text: str, layout: FolderLayout = "auto") -> None:
        self.text, self.layout = text, layout
        self.is_url = "://" in text
        self.is_hub_name = may_be_on_hub(text)

    @property
    def url_name(self) -> str:
        """Without its query or its chain."""
        return re.split(r"\?\w+=|::", self.text)[0].lower()

    def urls(self) -> list[Url]:
        return list(dict.fromkeys(url for each in _expanded(self.text) for url in matching(each)))

    @cached_property
    def matches(self) -> list[Path]:
        """The local files and folders."""
        return [] if self.is_url or self.is_hub_name else _matches(self.text)

    @cached_property
    def folders(self) -> list[Path]:
        """Empty unless it names folders alone. Each brings all that is below it."""
        folders = {path for path in self.matches if path.is_dir()}
        tops = each_once([path for path in self.matches if folders.isdisjoint(path.parents)])
        return tops if all(top.is_dir() for top in tops) else []


class ReadOptions(NamedTuple):
    image_columns: tuple[str, ...] = ()
    """Those whose images keep the column's name."""
    caption_fields: tuple[str, ...] = DEFAULT_FIELDS


@dataclass(frozen=True)
class SourceKind(ABC):
    """A source that has been found, but not opened. `data/source_kinds.py` lists the kinds."""

    description: ClassVar[str]
    """For messages, such as "tar shards"."""
    keys: ClassVar[tuple[str, ...]] = ()
    """A source's keys that change how this kind is read. The other kinds' keys are refused."""
    has_own_splits: ClassVar[bool] = False
    """Otherwise `split` goes by the names of its files and samples."""

    paths: Sequence[Path] = ()
    """The files or folders, or a dataset's one folder or Hub name."""
    urls: Sequence[Url] = ()

    @classmethod
    @abstractmethod
    def find(cls, path: SourcePath) -> Self | None:
        """None if the path is of another kind."""

    @abstractmethod
    def readers(self, source: Source, options: ReadOptions) -> Iterator[ShardReader]:
        """One for each shard. Lazily, as a source with a `limit` may need few."""

    def takes(self, key: str, source: Source) -> bool:
        return key in self.keys

    def check(self, source: Source, is_new: bool) -> None:  # noqa: B027 (it is optional)
        """Raises `UserError` before any rank starts. `is_new` is as for `check_source`."""

    def names_below_their_folder(self) -> list[str]:
        """The folder that they share may have any name, and is no part of a split's."""
        names = [str(each) for each in (*self.paths, *self.urls)]
        start = len(os.path.commonprefix(names).rpartition("/")[0]) + 1
        return [name[start:] for name in names]

    def in_split(self, split: str | None) -> Self:
        if self.has_own_splits or len(names := self.names_below_their_folder()) < 2:
            return self
        labels = [splits.of_data_file(name) for name in names]
        if self.urls:
            return replace(self, urls=splits.in_split(self.urls, labels, split))
        return replace(self, paths=splits.in_split(self.paths, labels, split))


def may_be_on_hub(location: str) -> bool:
    is_owner_and_name = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@[\w./%-]+)?", location)
    is_file_name = location.lower().endswith((".tar", ".toml", *TABLES, *META_FILES))
    return bool(is_owner_and_name and not is_file_name and not Path(is_owner_and_name[1]).is_dir())


def check_location(key: str, location: str | None, may_be_file: bool = False) -> None:
    """With `may_be_file`, a Hub name may go on with a file of its repository."""
    if not location or Path(location).exists():
        return
    name = HubName.of(location) if may_be_file else None
    repository = name.repository if name else location
    if repository.endswith(".safetensors") or not may_be_on_hub(repository):
        raise UserError(f"{key}: {location} does not exist (looking from {Path.cwd()}).")


def each_once(files: list[Path]) -> list[Path]:
    """Overlapping patterns, or links to one file, must not double its samples."""
    return list({file.resolve(): file.absolute() for file in files}.values())


def _expanded(path: str) -> Iterator[str]:
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}", path)
    sizes = [abs(int(a) - int(b)) // max(int(step or 1), 1) + 1 for a, b, step in ranges]
    sizes += [abs(ord(a) - ord(b)) + 1 for a, b in re.findall(r"\{(\D)\.\.(\D)\}", path)]
    sizes += [each.count(",") + 1 for each in re.findall(r"\{([^{}]*)", path)]
    if math.prod(sizes) > MAX_EXPANDED:
        raise SourceError(
            f"the braces in {path} give more than {MAX_EXPANDED:,} names. Check their ranges."
        )
    try:
        return braceexpand(path)
    except ValueError:
        raise SourceError(f"{path} has unbalanced braces.") from None


def _matches(path: str) -> list[Path]:
    if (literal := Path(path).expanduser()).exists():  # its name may hold [ or {
        return [literal]
    matches: list[Path] = []
    for pattern in (str(Path(pattern).expanduser()) for pattern in _expanded(path)):
        found = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 (may be absolute)
        if not found:
            raise SourceError(f"nothing matches {pattern} (looking from {Path.cwd()}).")
        matches += map(Path, found)
    return matches
