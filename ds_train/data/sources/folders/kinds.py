"""The kinds of source that are listed once, and then read in place: folders and META files."""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Self

from ds_train.data.records import columns
from ds_train.data.records.normalize import Normalizer
from ds_train.data.sources import splits
from ds_train.data.sources.caching import file_identity
from ds_train.data.sources.folders.entries import CaptionOptions
from ds_train.data.sources.folders.layouts import Folder, holds_samples
from ds_train.data.sources.folders.listing import FolderReader, Listing, list_once
from ds_train.data.sources.folders.meta_files import read_meta
from ds_train.data.sources.folders.scan import in_folder, in_meta_list
from ds_train.data.sources.kind import META_FILES, ReadOptions, SourceKind, SourcePath, each_once
from ds_train.data.sources.tables.reader import shard_rows, within_limit
from ds_train.errors import SourceError
from ds_train.recipe.data_schema import Source

logger = logging.getLogger(__name__)
_IDLE_KEYS = {  # of a folder, by its layout
    "files": ("columns",),
    "metadata": ("lines",),
    "folders": ("columns", "encoding", "lines"),
    "pairs": ("columns",),
}


class Listed(SourceKind):
    def readers(self, source: Source, options: ReadOptions) -> Iterator[FolderReader]:
        named = tuple(dict.fromkeys((*columns.NAMED_IMAGES, *options.image_columns)))
        captions = CaptionOptions(source.lines, source.encoding, options.caption_fields)
        normalizers = (
            Normalizer(path, tuple(source.columns.items()), named) for path in self.paths
        )
        listings = (each for one in normalizers for each in self._listings(source, one, captions))
        for listing, count in within_limit(listings, source.limit):
            for note in listing.notes():
                logger.info(note)
            yield from (
                FolderReader(listing, rows, listing.normalizer) for rows in shard_rows(count)
            )

    @abstractmethod
    def _listings(
        self, source: Source, normalizer: Normalizer, captions: CaptionOptions
    ) -> Iterator[Listing]:
        """Of the path that is the normalizer's root."""


class ImageFolder(Listed):
    description = "a folder of images"
    keys = ("columns", "encoding", "layout", "lines", "split", "ignore")

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        return cls(path.folders) if any(map(holds_samples, path.folders)) else None

    def check(self, source: Source, is_new: bool) -> None:
        layouts = []
        for folder in (Folder(path, source.ignore, source.split) for path in self.paths):
            layouts.append(layout := folder.layout(source.layout))
            if is_new and not source.split:
                splits.refuse_mixed(folder.splits(), folder.path)
            if is_new and source.layout == "auto":
                folder.refuse_a_guess(layout, "give the source 'layout: {}'")
            if layout == "files" and not folder.captioned:
                raise SourceError(
                    f"no image in {folder.path} has a caption beside it, as a .txt or "
                    f".json file of the same name.{folder.hint()} To caption each with the name "
                    "of its folder, give the source 'layout: folders'."
                )
        stated = source.model_dump(exclude_defaults=True)
        if idle := [key for key in stated if all(key in _IDLE_KEYS[each] for each in layouts)]:
            raise SourceError(
                f"'{idle[0]}' does not apply to {source.path}, whose layout is '{layouts[0]}'."
            )

    def _listings(
        self, source: Source, normalizer: Normalizer, captions: CaptionOptions
    ) -> Iterator[Listing]:
        folder = Folder(normalizer.root, source.ignore, source.split)
        layout = folder.layout(source.layout)
        find = partial(in_folder, folder, layout, normalizer, source.encoding)
        yield list_once(folder.path, layout, folder.state(), find, normalizer, captions)


class FolderWithLayout(ImageFolder):
    """A stated `layout` makes a folder one of images, whatever else it holds."""

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        return cls(path.folders) if path.layout != "auto" and path.folders else None


class MetaFiles(Listed):
    description = "a META file"
    keys = ("columns", "root", "encoding", "split")

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        are_meta = (each.is_file() and each.suffix.lower() in META_FILES for each in path.matches)
        return cls(each_once(path.matches)) if path.matches and all(are_meta) else None

    def check(self, source: Source, is_new: bool) -> None:
        for path in self.paths:
            read_meta(path, source.root, source.encoding)

    def _listings(
        self, source: Source, normalizer: Normalizer, captions: CaptionOptions
    ) -> Iterator[Listing]:
        for listed in read_meta(normalizer.root, source.root, source.encoding):
            own = replace(normalizer, root=listed.root)
            find = partial(in_meta_list, listed, own, source.encoding)
            state = f"{listed.ratio} {file_identity(listed.path)}"
            yield list_once(listed.path, None, state, find, own, captions)
