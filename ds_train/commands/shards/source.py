"""The samples that `ds-train shards` packs, read as training would read them."""

import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ds_train.data.kohya.dataset_toml import is_toml
from ds_train.data.kohya.folders import read_folders
from ds_train.data.records import columns
from ds_train.data.records.captions import find_captions
from ds_train.data.records.images import is_image, upright_size
from ds_train.data.records.parsing import parse_record
from ds_train.data.samples import Visit
from ds_train.data.shards import OpenShard, in_split, indexed, stated_splits
from ds_train.data.source_kinds import locate
from ds_train.data.sources.caching import Builders
from ds_train.data.sources.folders.entries import (
    CaptionOptions,
    Entry,
    field_of,
    text_files,
    unless_empty,
)
from ds_train.data.sources.folders.kinds import ImageFolder
from ds_train.data.sources.folders.layouts import Folder
from ds_train.data.sources.folders.listing import FolderReader, Listing
from ds_train.data.sources.kind import META_FILES, TABLES, ReadOptions, SourceKind, SourcePath
from ds_train.data.sources.splits import ALL, of_data_file, refuse_mixed
from ds_train.data.sources.tables.kinds import (
    HubDataset,
    SavedDataset,
    TableFiles,
    Tables,
    first_records,
)
from ds_train.errors import SkipSample, SourceError, UserError
from ds_train.recipe.data_schema import Source

_SPLIT_FIX = "Add --split train, or --split all to pack all of it."


@dataclass(frozen=True)
class Found:
    visits: list[Visit]
    listings: list[Listing]
    options: CaptionOptions
    has_images: bool
    hint: str
    """What to try, should none of them be usable."""

    def read(self, visit: Visit) -> tuple[str, dict[str, bytes] | str]:
        """The sample's name, and its files or why it has none."""
        is_listed = isinstance(visit.reader, FolderReader)
        name = visit.key if is_listed else f"{Path(str(visit.shard)).name}, {visit.key}"
        try:
            if visit.problem:
                raise SkipSample(visit.problem)
            files = dict(visit.read().files)
            images = {field: files.pop(field) for field in [*files] if is_image(field)}
            if not is_listed:
                images = {field_of(i, f.removesuffix("png")): i for f, i in images.items()}
            record = parse_record(files["json"])
            paths = (str(record.get(key)) for key in columns.PATHS if len(images) == 1)
            name = name if is_listed else next(filter(is_image, paths), name)
            if not (is_listed and "txt" in files):
                entry = unless_empty(Entry(name, images, record=record), not self.has_images)
                files = text_files(entry, self.options, needs_caption=True)
            if "txt" in files:
                files["txt"] = find_captions(files, ("json.captions",))[1][0].encode()
            return name, {**images, **files}
        except SkipSample as reason:
            return name, str(reason)


def find_samples(source: Source, options: CaptionOptions, workers: int) -> Found:
    located, hint = _locate(source)
    if not source.split:
        names = located.names_below_their_folder()
        refuse_mixed(
            {of_data_file(name): name for name in names}, source.path, _SPLIT_FIX, "SOURCE"
        )
    named = (*columns.NAMED_IMAGES, *_other_images(source, located))
    readers = list(located.readers(source, ReadOptions(named, options.fields)))
    shards = list(indexed(iter(readers), source, Builders(workers)))
    shards = in_split(shards, ALL if located.has_own_splits else source.split)
    refuse_mixed(stated_splits(shards), source.path, _SPLIT_FIX, "SOURCE")
    visits = [visit for shard in shards for visit in OpenShard(shard)]
    listings = {each.table: None for each in readers if isinstance(each, FolderReader)}
    if not visits:
        raise UserError(f"{source.path} holds no images.")
    has_images = any(map(is_image, {field for visit in visits for field in visit.members}))
    return Found(visits, list(listings), replace(options, encoding=None), has_images, hint)


def _locate(source: Source) -> tuple[SourceKind, str]:
    path = Path(source.path)
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if _has_repeats(source):
        raise UserError(
            f"{path} may be laid out for kohya, and shards cannot hold its repeats. Train on it as "
            "it is; or pack its image folders with --layout files or --layout folders, and give "
            "each of those sources its 'repeats'."
        )
    if not path.is_dir():
        if source.layout != "auto":
            raise UserError(f"--layout applies to a folder, which {path} is not.")
        if path.suffix.lower() not in (*TABLES, *META_FILES):
            raise UserError(
                f"{path} is not a folder, or a {', '.join((*TABLES, *META_FILES))} file."
            )
        return locate(source), ""
    folder = Folder(path, (), source.split)
    may_be_dataset = source.layout == "auto" and not (folder.captioned or folder.metadata)
    for kind in (SavedDataset, HubDataset, TableFiles) if may_be_dataset else ():
        if dataset := kind.find(SourcePath(str(path.absolute()))):
            return dataset.in_split(source.split), ""
    if source.root:
        raise UserError("--root applies to a JSON or JSONL list, not to a folder.")
    layout = folder.layout(source.layout)
    if source.layout == "auto":
        folder.refuse_a_guess(layout, "add --layout {}")
    hint = folder.hint() if layout == "files" else ""
    if layout == "files" and folder.images and not folder.captioned:
        hint += " To caption each image with the name of its folder, add --layout folders."
    return ImageFolder([path.absolute()]), hint


def _has_repeats(source: Source) -> bool:
    try:
        return is_toml(source.path) or bool(read_folders(source, detects=True))
    except SourceError:  # it is unclear
        return True


def _other_images(source: Source, located: SourceKind) -> list[str]:
    """No family is at hand to choose among stored images, so each keeps its column's name."""
    if not isinstance(located, Tables) or (table := next(located.tables(source), None)) is None:
        return []
    stored = dict.fromkeys(table.image_columns)
    for record in first_records(table):
        stored |= {name: None for name, cell in record.items() if _is_an_image(cell)}
    is_main = len(stored) == 1 and table.image_columns
    return [name for name in stored if name not in columns.IMAGES and not is_main]


def _is_an_image(cell: Any) -> bool:
    if isinstance(cell, list):
        return bool(cell) and _is_an_image(cell[0])
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return isinstance(content, bytes) and upright_size(io.BytesIO(content)) != (0, 0)
