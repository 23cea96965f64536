"""What can be refused about a source before its data is opened. Imports nothing slow."""

from pathlib import Path

from ds_train.data.sources import splits
from ds_train.data.sources.downloads import limit_in_bytes
from ds_train.data.sources.folder_layouts import Folder
from ds_train.data.sources.locate import BUILTIN, Kind, Located, locate
from ds_train.errors import UserError
from ds_train.recipe.data_schema import HeldOutSource

_OF_SHARDS = ("encoding", "allow_damaged", "split", "columns")
_KEYS_OF_KIND = {
    Kind.SHARDS: _OF_SHARDS,
    Kind.REMOTE_SHARDS: _OF_SHARDS,
    Kind.TABLE_FILES: ("columns", "root", "split", "encoding"),
    Kind.REMOTE_TABLES: ("columns", "root", "split"),
    Kind.SAVED_DATASET: ("columns", "root", "split"),
    Kind.DATASET: ("columns", "root", "split", "config", "stream"),
    Kind.FOLDER: ("columns", "encoding", "layout", "lines", "split", "ignore"),
    Kind.META: ("columns", "root", "encoding", "split"),
}
READING_KEYS = frozenset(key for keys in _KEYS_OF_KIND.values() for key in keys)
_IDLE_KEYS = {  # of a folder, by its layout
    "files": ("columns",),
    "metadata": ("lines",),
    "folders": ("columns", "encoding", "lines"),
    "pairs": ("columns",),
}


def check_source(source: HeldOutSource, is_new: bool = True) -> None:
    """Refuses a path that gives no data, and keys that would do nothing. Draws nothing.

    A source that `is_new` to its run is also refused where reading it would take a guess.
    """
    is_builtin = source.path in BUILTIN
    located = Located(BUILTIN[source.path][0], []) if is_builtin else locate(source)
    kind, paths = located.kind, located.paths
    stated = source.model_dump(exclude_defaults=True)
    # An earlier release's run has these two keys on every source.
    idle = READING_KEYS.difference(_KEYS_OF_KIND[kind], ("stream", "ignore"))
    if kind in (Kind.SHARDS, Kind.REMOTE_SHARDS) and source.columns.keys() - {"image"}:
        idle |= {"columns"}
    if key := next((key for key in stated if key in idle), None):
        raise UserError(
            f"data.sources: '{key}' does not apply to {source.path}, which is {kind.value}."
        )
    if source.root and not Path(source.root).is_dir():
        raise UserError(f"data.sources: root: {source.root} is not a folder.")
    if located.urls:
        limit_in_bytes()
    if kind is Kind.FOLDER:
        _check_folders(source, paths, is_new)
    elif kind is Kind.META:
        from ds_train.data.sources.meta_files import read_meta  # imports pyarrow

        for path in paths:
            read_meta(path, source.root, source.encoding)
    if not located.has_own_splits:
        splits.wanted(source.split)
    if is_new and not source.split:
        names = located.names_below_their_folder()
        split_of = splits.of_data_file
        splits.refuse_mixed(
            {split_of(name): name for name in names}, f"data.sources: {source.path}"
        )


def _check_folders(source: HeldOutSource, paths: list[Path], is_new: bool) -> None:
    layouts = []
    for folder in (Folder(path, source.ignore, source.split) for path in paths):
        layouts.append(layout := folder.layout(source.layout))
        if is_new and not source.split:
            splits.refuse_mixed(folder.splits(), f"data.sources: {folder.path}")
        if is_new and source.layout == "auto":
            folder.refuse_a_guess(layout, "give the source 'layout: {}'")
        if layout == "files" and not folder.captioned:
            raise UserError(
                f"data.sources: no image in {folder.path} has a caption beside it, as a .txt or "
                f".json file of the same name.{folder.hint()} To caption each with the name of its "
                "folder, give the source 'layout: folders'."
            )
    stated = source.model_dump(exclude_defaults=True)
    if idle := [key for key in stated if all(key in _IDLE_KEYS[each] for each in layouts)]:
        raise UserError(
            f"data.sources: '{idle[0]}' does not apply to {source.path}, whose layout is "
            f"'{layouts[0]}'."
        )
