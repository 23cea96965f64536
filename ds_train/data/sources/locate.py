"""What a source's `path` leads to. Opens no data, and imports nothing slow."""

import glob
import pkgutil
import re
import shlex
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from ds_train.data.sources.downloads import limit_in_bytes
from ds_train.data.sources.folder_layouts import Folder, holds_samples
from ds_train.errors import UserError, suggest
from ds_train.recipe.schema import HeldOutSource, Layout

TABLES = (".parquet", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
META_FILES = (".yaml", ".yml")
_SPLIT = r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])"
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
    SAVED_DATASET = "a folder from save_to_disk"
    DATASET = "a dataset"
    FOLDER = "a folder of pictures"
    META = "a META file"


_KEYS_OF_KIND = {
    Kind.SHARDS: ("encoding", "allow_damaged"),
    Kind.REMOTE_SHARDS: ("encoding", "allow_damaged"),
    Kind.TABLE_FILES: ("columns", "root", "encoding"),
    Kind.SAVED_DATASET: ("columns", "root", "split"),
    Kind.DATASET: ("columns", "root", "split", "config"),
    Kind.FOLDER: ("columns", "encoding", "layout", "lines"),
    Kind.META: ("columns", "root", "encoding"),
}
READING_KEYS = frozenset(key for keys in _KEYS_OF_KIND.values() for key in keys)
_IDLE_KEYS = {  # of a folder, by its layout
    "files": ("columns",),
    "metadata": ("lines",),
    "folders": ("columns", "encoding", "lines"),
    "pairs": ("columns",),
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
    """The files or folders, or a dataset's one folder or Hub name. URLs are not looked up."""


def check_source(source: HeldOutSource) -> None:
    """Refuses a path that gives no data, and keys that would do nothing. Draws nothing."""
    is_builtin = source.path in _BUILTIN
    kind, paths = (
        (_BUILTIN[source.path][0], []) if is_builtin else locate(source.path, source.layout)
    )
    stated = source.model_dump(exclude_defaults=True)
    for key in stated:
        if key not in _KEYS_OF_KIND[kind] and key in READING_KEYS:
            raise UserError(
                f"data.sources: '{key}' does not apply to {source.path}, which is {kind.value}."
            )
    if source.root and not Path(source.root).is_dir():
        raise UserError(f"data.sources: root: {source.root} is not a folder.")
    if kind is Kind.REMOTE_SHARDS:
        limit_in_bytes()
    elif kind is Kind.FOLDER:
        layouts = [Folder(path).layout_to_train(source.layout) for path in paths]
        if idle := [key for key in stated if all(key in _IDLE_KEYS[each] for each in layouts)]:
            raise UserError(
                f"data.sources: '{idle[0]}' does not apply to {source.path}, whose layout is "
                f"'{layouts[0]}'."
            )
    elif kind is Kind.META:
        from ds_train.data.sources.meta_files import read_meta  # imports pyarrow

        for path in paths:
            read_meta(path, source.root, source.encoding)


def may_be_on_hub(location: str) -> bool:
    is_owner_and_name = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@[\w./%-]+)?", location)
    is_file_name = location.lower().endswith((".tar", *TABLES, *META_FILES))
    return bool(is_owner_and_name and not is_file_name and not Path(is_owner_and_name[1]).is_dir())


def locate(path: str, layout: Layout = "auto") -> Located:
    """A stated `layout` makes a folder one of pictures, whatever else it holds."""
    if path.startswith("builtin:"):
        return _builtin(path)
    if "://" in path:
        if path.partition("?")[0].lower().endswith(TABLES):
            raise UserError(f"data.sources: {path} is a table. Only shards are read from URLs.")
        expanded(path)
        return Located(Kind.REMOTE_SHARDS, [])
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
        f"data.sources: {path} has no .tar shards, and is not a folder of pictures or a dataset's "
        f"folder. For pictures, name their folder; for a table, its {', '.join(TABLES)} files."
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
    return locate(str(pkgutil.resolve_name(f"ds_train.data.sources.builtin.{_BUILTIN[path][1]}")()))


def refuse_compressed(shard: object, tool: str) -> UserError:
    name, problem = str(shard), "is compressed, so its samples cannot be read out of order"
    if "://" in name:
        return UserError(f"{name} {problem}. Download it, and repack it with {tool} -d.")
    plain = re.sub(r"(\.tar\.\w+|\.tgz)$", ".tar", name, flags=re.IGNORECASE)
    plain = name.removesuffix(".tar") + "-plain.tar" if plain == name else plain
    return UserError(
        f"{name} {problem}. To repack it, run: "
        f"{tool} -dc {shlex.quote(name)} > {shlex.quote(plain)} && rm {shlex.quote(name)}"
    )


def _each_once(files: list[Path]) -> list[Path]:
    """Overlapping patterns, or links to one file, must not double its samples."""
    return list({file.resolve(): file.absolute() for file in files}.values())


def expanded(path: str) -> list[str]:
    try:
        return list(braceexpand(path))
    except ValueError:
        raise UserError(f"data.sources: {path} has unbalanced braces.") from None


def _matches(path: str) -> list[Path]:
    if (literal := Path(path).expanduser()).exists():  # its name may hold [ or {
        return [literal]
    matches: list[Path] = []
    for pattern in (str(Path(pattern).expanduser()) for pattern in expanded(path)):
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
