"""What a source's `path` leads to. Opens no data, and imports nothing slow."""

import glob
import math
import os
import pkgutil
import re
import shlex
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from ds_train.data.sources import splits
from ds_train.data.sources.folder_layouts import holds_samples
from ds_train.data.sources.remote import Url, matching
from ds_train.errors import UserError, suggest
from ds_train.recipe.data_schema import HeldOutSource, Layout

MAX_EXPANDED = 1_000_000
TABLES = (".parquet", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
META_FILES = (".yaml", ".yml")
_COMPRESSED = {
    ".tar.gz": "gzip",
    ".tgz": "gzip",
    ".tar.bz2": "bzip2",
    ".tar.xz": "xz",
    ".tar.zst": "zstd",
}


class Kind(Enum):
    SHARDS = "tar shards"
    REMOTE_SHARDS = "tar shards at a URL"
    TABLE_FILES = "table files"
    REMOTE_TABLES = "parquet files at a URL"
    SAVED_DATASET = "a folder from save_to_disk"
    DATASET = "a dataset"
    FOLDER = "a folder of images"
    META = "a META file"


BUILTIN = {  # each with the function that writes it
    "builtin:scenes": (Kind.SHARDS, "scenes:scene_shards"),
    "builtin:edits": (Kind.SHARDS, "scene_tasks:edit_shards"),
    "builtin:questions": (Kind.SHARDS, "scene_tasks:question_shards"),
    "builtin:modalities": (Kind.SHARDS, "scene_modalities:modality_shards"),
    "builtin:sorting": (Kind.TABLE_FILES, "sorting:sorting_table"),
}


class Located(NamedTuple):
    kind: Kind
    paths: list[Path]
    """The files or folders, or a dataset's one folder or Hub name."""
    urls: Sequence[Url] = ()

    @property
    def has_own_splits(self) -> bool:
        return self.kind in (Kind.DATASET, Kind.SAVED_DATASET)

    def names_below_their_folder(self) -> list[str]:
        """The folder that they share may have any name, and is no part of a split's."""
        names = [str(each) for each in (*self.paths, *self.urls)]
        start = len(os.path.commonprefix(names).rpartition("/")[0]) + 1
        return [name[start:] for name in names]

    def in_split(self, split: str | None) -> "Located":
        if self.has_own_splits or len(names := self.names_below_their_folder()) < 2:
            return self
        labels = [splits.of_data_file(name) for name in names]
        if self.urls:
            return self._replace(urls=splits.in_split(self.urls, labels, split))
        return self._replace(paths=splits.in_split(self.paths, labels, split))


def may_be_on_hub(location: str) -> bool:
    is_owner_and_name = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@[\w./%-]+)?", location)
    is_file_name = location.lower().endswith((".tar", *TABLES, *META_FILES))
    return bool(is_owner_and_name and not is_file_name and not Path(is_owner_and_name[1]).is_dir())


def locate(source: HeldOutSource) -> Located:
    return _locate(source.path, source.layout).in_split(source.split)


def _locate(path: str, layout: Layout = "auto") -> Located:
    """A stated `layout` makes a folder one of images, whatever else it holds."""
    if path.startswith("builtin:"):
        return _builtin(path)
    if "://" in path:
        return _remote(path)
    if may_be_on_hub(path):
        return Located(Kind.DATASET, [Path(path)])
    matches = _matches(path)
    tops = _outermost(matches)
    are_folders = all(top.is_dir() for top in tops)
    if are_folders and layout != "auto":
        return Located(Kind.FOLDER, tops)
    if shards := [shard for match in matches for shard in _shards_at(match)]:
        return Located(Kind.SHARDS, _each_once(shards))
    if tables := [match for match in matches if _is_table(match)]:
        return Located(Kind.TABLE_FILES, _each_once(tables))
    if len(matches) == 1 and (located := dataset_in(matches[0].absolute())):
        return located
    if all(match.is_file() and match.suffix.lower() in META_FILES for match in matches):
        return Located(Kind.META, _each_once(matches))
    if are_folders and any(map(holds_samples, tops)):
        return Located(Kind.FOLDER, tops)
    raise UserError(
        f"data.sources: {path} has no .tar shards, and is not a folder of images or a dataset's "
        f"folder. For images, name their folder; for a table, its {', '.join(TABLES)} files."
    )


def _outermost(paths: list[Path]) -> list[Path]:
    """A folder brings all that is below it, which a pattern may match as well."""
    folders = {path for path in paths if path.is_dir()}
    return _each_once([path for path in paths if folders.isdisjoint(path.parents)])


def _is_table(path: Path) -> bool:
    if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zst") and path.stem.lower().endswith(TABLES):
        raise UserError(f"data.sources: {path} is compressed. Decompress it.")
    return path.is_file() and path.suffix.lower() in TABLES


def dataset_in(folder: Path) -> Located | None:
    if any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        return Located(Kind.SAVED_DATASET, [folder])
    card = folder / "README.md"
    if card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        return Located(Kind.DATASET, [folder])  # a copy from the Hub, whose card lists its splits
    names = sorted(glob.glob("**/*.parquet", root_dir=folder, recursive=True))  # noqa: PTH207
    return (
        Located(Kind.TABLE_FILES, _each_once([folder / name for name in names])) if names else None
    )


def _builtin(path: str) -> Located:
    if path not in BUILTIN:
        raise UserError(f"data.sources: no source '{path}'. {suggest(path, BUILTIN)}")
    return _locate(str(pkgutil.resolve_name(f"ds_train.data.sources.builtin.{BUILTIN[path][1]}")()))


def refuse_compressed(shard: object, tool: str) -> UserError:
    name, problem = str(shard), "is compressed, so its samples cannot be read out of order"
    if "://" in name:
        return UserError(f"{name} {problem}. Download it, and repack it with {tool} -d.")
    plain = re.sub(r"(\.tar\.\w+|\.tgz)$", ".tar", name, flags=re.IGNORECASE)
    plain = name.removesuffix(".tar") + "-plain.tar" if plain == name else plain
    if Path(plain).exists():
        return UserError(
            f"{name} {problem}. If {plain} is its repacked copy, move it out of the source."
        )
    packed, plain, kept = map(shlex.quote, (name, plain, f"{name}.bak"))
    return UserError(  # neither command replaces a file
        f"{name} {problem}. To repack it, run: "
        f"(set -C; {tool} -dc {packed} > {plain}) && mv -n {packed} {kept}"
    )


def _each_once(files: list[Path]) -> list[Path]:
    """Overlapping patterns, or links to one file, must not double its samples."""
    return list({file.resolve(): file.absolute() for file in files}.values())


def _expanded(path: str) -> Iterator[str]:
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}", path)
    sizes = [abs(int(a) - int(b)) // max(int(step or 1), 1) + 1 for a, b, step in ranges]
    sizes += [abs(ord(a) - ord(b)) + 1 for a, b in re.findall(r"\{(\D)\.\.(\D)\}", path)]
    sizes += [each.count(",") + 1 for each in re.findall(r"\{([^{}]*)", path)]
    if math.prod(sizes) > MAX_EXPANDED:
        raise UserError(
            f"data.sources: the braces in {path} give more than {MAX_EXPANDED:,} names. Check "
            "their ranges."
        )
    try:
        return braceexpand(path)
    except ValueError:
        raise UserError(f"data.sources: {path} has unbalanced braces.") from None


def _remote(path: str) -> Located:
    name = re.split(r"\?\w+=|::", path)[0].lower()
    if name.endswith(TABLES) and not name.endswith(".parquet"):
        raise UserError(f"data.sources: {path}: only shards and parquet files are read from URLs.")
    urls = list(dict.fromkeys(url for each in _expanded(path) for url in matching(each)))
    return Located(
        Kind.REMOTE_TABLES if name.endswith(".parquet") else Kind.REMOTE_SHARDS, [], urls
    )


def _matches(path: str) -> list[Path]:
    if (literal := Path(path).expanduser()).exists():  # its name may hold [ or {
        return [literal]
    matches: list[Path] = []
    for pattern in (str(Path(pattern).expanduser()) for pattern in _expanded(path)):
        found = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 (may be absolute)
        if not found:
            raise UserError(f"data.sources: nothing matches {pattern} (looking from {Path.cwd()}).")
        matches += map(Path, found)
    return matches


def _shards_at(path: Path) -> list[Path]:
    files = [path]
    if path.is_dir():
        # glob leaves out hidden files, such as macOS's ._ twins, and follows linked folders.
        names = glob.glob("**/*.[tT]*", root_dir=path, recursive=True)  # noqa: PTH207
        files = [path / name for name in sorted(names)]
    for file in files:
        for ending, tool in _COMPRESSED.items():
            if file.name.lower().endswith(ending):
                raise refuse_compressed(file, tool)
    return [file for file in files if file.suffix.lower() == ".tar"]
