"""The table of source kinds, and what can be refused about a source before it is opened."""

from pathlib import Path

from ds_train.checkpoint.migrate import FORMER_READING
from ds_train.data.sources import splits
from ds_train.data.sources.builtin import Builtin
from ds_train.data.sources.folders.kinds import FolderWithLayout, ImageFolder, MetaFiles
from ds_train.data.sources.kind import TABLES, SourceKind, SourcePath
from ds_train.data.sources.remote import limit_in_bytes
from ds_train.data.sources.tables.kinds import HubDataset, RemoteParquet, SavedDataset, TableFiles
from ds_train.data.sources.tar import TarShards
from ds_train.data.sources.text_files import TextFiles
from ds_train.errors import SourceError
from ds_train.recipe.data_schema import Source

# The first that recognises a path reads it.
KINDS: tuple[type[SourceKind], ...] = (
    Builtin,
    RemoteParquet,
    FolderWithLayout,
    TarShards,
    SavedDataset,
    HubDataset,
    TableFiles,
    MetaFiles,
    ImageFolder,
    TextFiles,
)
READING_KEYS = frozenset(key for kind in KINDS for key in kind.keys)


def locate(source: Source) -> SourceKind:
    path = SourcePath(source.path, source.layout)
    for kind in KINDS:
        if found := kind.find(path):
            return found.in_split(source.split)
    raise SourceError(
        f"{source.path} has no .tar shards, and is not a folder of images or a dataset's folder. "
        f"For images, name their folder; for a table, its {', '.join(TABLES)} files; for plain "
        "text, its .txt files."
    )


def unranked(source: Source) -> Source:
    """For a run that began before `layout: auto` knew preference pairs."""
    if source.layout != "auto" or not isinstance(kind := locate(source), ImageFolder):
        return source
    return source.model_copy(update={"layout": kind.unranked_layout(source)})


def check_source(source: Source, is_new: bool = True) -> None:
    """Refuses a path that gives no data, and keys that would do nothing.

    A source that `is_new` to its run is also refused where reading it would take a guess.
    """
    kind = locate(source)
    for key in source.model_dump(exclude_defaults=True):
        if key in READING_KEYS - FORMER_READING.keys() and not kind.takes(key, source):
            raise SourceError(
                f"'{key}' does not apply to {source.path}, which is {kind.description}."
            )
    if source.root and not Path(source.root).is_dir():
        raise SourceError(f"root: {source.root} is not a folder.")
    if masks := source.mask_folder:
        if not Path(masks).is_dir():
            raise SourceError(f"mask: {masks} is not a folder. Name one, or write alpha or file.")
        if not isinstance(kind, ImageFolder):
            raise SourceError(
                f"a folder of masks does not apply to {source.path}, which is {kind.description}. "
                "Give each sample a mask.png or a mask column, and the source 'mask: file'."
            )
    if kind.urls:
        limit_in_bytes()
    kind.check(source, is_new)
    if not kind.has_own_splits:
        splits.wanted(source.split)
    if is_new and not source.split:
        names = kind.names_below_their_folder()
        splits.refuse_mixed({splits.of_data_file(name): name for name in names}, source.path)
