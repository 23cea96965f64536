"""What a source's `path` leads to. Opens no data, and imports nothing slow."""

import glob
import pkgutil
import re
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from ds_train.errors import UserError, suggest
from ds_train.recipe.schema import HeldOutSource

_TABLES = (".parquet", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_SPLIT = r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])"
_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


class Kind(Enum):
    SHARDS = "tar shards"
    TABLE_FILES = "table files"
    SAVED_DATASET = "a folder from save_to_disk"
    DATASET = "a dataset"


_KEYS_OF_KIND = {
    Kind.SHARDS: (),
    Kind.TABLE_FILES: ("columns", "root"),
    Kind.SAVED_DATASET: ("columns", "root", "split"),
    Kind.DATASET: ("columns", "root", "split", "config"),
}
_BUILTIN = {  # each with the function that writes it
    "builtin:scenes": (Kind.SHARDS, "scenes:scene_shards"),
    "builtin:edits": (Kind.SHARDS, "scene_tasks:edit_shards"),
    "builtin:questions": (Kind.SHARDS, "scene_tasks:question_shards"),
    "builtin:modalities": (Kind.SHARDS, "scene_modalities:modality_shards"),
    "builtin:sorting": (Kind.TABLE_FILES, "sorting:sorting_table"),
}


class Located(NamedTuple):
    kind: Kind
    paths: list[Path]
    """The files, or a dataset's one folder or Hub name."""


def check_source(source: HeldOutSource) -> None:
    """Refuses a path that gives no data, and keys that would do nothing. Draws nothing."""
    kind, _ = _BUILTIN.get(source.path) or locate(source.path)
    for key in _KEYS_OF_KIND[Kind.DATASET]:
        if getattr(source, key) and key not in _KEYS_OF_KIND[kind]:
            raise UserError(
                f"data.sources: '{key}' does not apply to {source.path}, which is {kind.value}."
            )
    if source.root and not Path(source.root).is_dir():
        raise UserError(f"data.sources: root: {source.root} is not a folder.")


def may_be_on_hub(location: str) -> bool:
    is_owner_and_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", location)
    is_file_name = location.lower().endswith((".tar", *_TABLES))
    return bool(is_owner_and_name) and not is_file_name and not Path(location).parent.is_dir()


def locate(path: str) -> Located:
    if path.startswith("builtin:"):
        return _builtin(path)
    if "://" in path:
        raise UserError(f"data.sources: {path} is a URL. Copy the shards to a local folder.")
    if may_be_on_hub(path):
        return Located(Kind.DATASET, [Path(path)])
    matches = _matches(path)
    if shards := [shard for match in matches for shard in _shards_at(match)]:
        return Located(Kind.SHARDS, _each_once(shards))
    if tables := [match for match in matches if _is_table(match)]:
        return Located(Kind.TABLE_FILES, _each_once(tables))
    if len(matches) == 1 and (located := _dataset_in(matches[0].absolute())):
        return located
    raise UserError(
        f"data.sources: {path} has no .tar shards, and is not a dataset's folder. For a table, "
        f"name its {', '.join(_TABLES)} files. To pack a folder of images, run: "
        "ds-train shards SOURCE OUT"
    )


def _is_table(path: Path) -> bool:
    if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zst") and path.stem.lower().endswith(
        _TABLES
    ):
        raise UserError(f"data.sources: {path} is compressed. Decompress it.")
    return path.is_file() and path.suffix.lower() in _TABLES


def _dataset_in(folder: Path) -> Located | None:
    if any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        return Located(Kind.SAVED_DATASET, [folder])
    card = folder / "README.md"
    if card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        return Located(Kind.DATASET, [folder])  # a copy from the Hub, whose card lists its splits
    names = sorted(glob.glob("**/*.parquet", root_dir=folder, recursive=True))  # noqa: PTH207
    splits = {re.search(_SPLIT, name.lower()) is not None for name in names}
    if len(splits) > 1:
        raise UserError(
            f"data.sources: {folder} seems to hold test or validation files among others. "
            f"Name those to use with a pattern, such as {folder}/**/train*.parquet."
        )
    return (
        Located(Kind.TABLE_FILES, _each_once([folder / name for name in names])) if names else None
    )


def _builtin(path: str) -> Located:
    if path not in _BUILTIN:
        raise UserError(f"data.sources: no source '{path}'. {suggest(path, _BUILTIN)}")
    return locate(str(pkgutil.resolve_name(f"ds_train.data.{_BUILTIN[path][1]}")()))


def _each_once(files: list[Path]) -> list[Path]:
    """Overlapping patterns, or links to one file, must not double its samples."""
    return list({file.resolve(): file.absolute() for file in files}.values())


def _matches(path: str) -> list[Path]:
    if (literal := Path(path).expanduser()).exists():  # its name may hold [ or {
        return [literal]
    try:
        patterns = [str(Path(pattern).expanduser()) for pattern in braceexpand(path)]
    except ValueError:
        raise UserError(f"data.sources: {path} has unbalanced braces.") from None
    matches: list[Path] = []
    for pattern in patterns:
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
        if file.name.lower().endswith(_COMPRESSED):
            raise UserError(
                f"{file} is compressed, so its samples cannot be read out of order. "
                "Decompress it to a plain .tar, for instance with gunzip."
            )
    return [file for file in files if file.suffix.lower() == ".tar"]
