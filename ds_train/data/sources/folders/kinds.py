"""The kinds of source that are listed once, and then read in place: folders and META files."""

import json
import logging
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

from ds_train.data.records import columns
from ds_train.data.records.normalize import Normalizer
from ds_train.data.sources import splits
from ds_train.data.sources.caching import file_identity
from ds_train.data.sources.folders.entries import CaptionOptions, Entry
from ds_train.data.sources.folders.layouts import Folder, holds_samples
from ds_train.data.sources.folders.listing import FolderReader, Listing, list_once
from ds_train.data.sources.folders.meta_files import read_meta
from ds_train.data.sources.folders.scan import in_folder, in_meta_list, with_masks
from ds_train.data.sources.kind import META_FILES, ReadOptions, SourceKind, SourcePath, each_once
from ds_train.data.sources.tables.reader import shard_rows, within_limit
from ds_train.errors import SourceError
from ds_train.recipe.data_schema import FolderLayout, ImageSource, Source

logger = logging.getLogger(__name__)
_OF_CAPTION_FILES = ("default_caption", "caption_extension")
_IDLE_KEYS = {  # of a folder, by its layout
    "files": ("columns",),
    "metadata": ("lines", *_OF_CAPTION_FILES),
    "folders": ("columns", "encoding", "lines", *_OF_CAPTION_FILES),
    "pairs": ("columns", *_OF_CAPTION_FILES),
    "preferences": ("columns", "caption_extension"),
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
            for note in listing.notes(is_stated=source.layout != "auto"):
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
    keys: ClassVar[tuple[str, ...]] = (
        "columns",
        "encoding",
        "layout",
        "lines",
        "split",
        "ignore",
        "recursive",
    )
    keys += _OF_CAPTION_FILES

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        return cls(path.folders) if any(map(holds_samples, path.folders)) else None

    def check(self, source: Source, is_new: bool) -> None:
        layouts = []
        for folder in (Folder.of_source(path, source) for path in self.paths):
            layouts.append(layout := layout_of(folder, source))
            if is_new and not source.split:
                splits.refuse_mixed(folder.splits(), folder.path)
            if is_new and source.layout == "auto":
                folder.refuse_a_guess(layout, "give the source 'layout: {}'")
            if layout == "files" and not folder.captioned:
                _refuse_missing_captions(folder, source)
        stated = source.model_dump(exclude_defaults=True)
        if idle := [key for key in stated if all(key in _IDLE_KEYS[each] for each in layouts)]:
            raise SourceError(
                f"'{idle[0]}' does not apply to {source.path}, whose layout is '{layouts[0]}'."
            )

    def unranked_layout(self, source: Source) -> FolderLayout:
        """The one to state, for `chosen/` and `rejected/` to be read as any folders are."""
        folders = [Folder.of_source(path, source) for path in self.paths]
        if all(layout_of(each, source) != "preferences" for each in folders):
            return source.layout
        layouts = {_heeding_captions(each.unranked_layout(), source) for each in folders}
        return layouts.pop() if len(layouts) == 1 else source.layout

    def _listings(
        self, source: Source, normalizer: Normalizer, captions: CaptionOptions
    ) -> Iterator[Listing]:
        folder = Folder.of_source(normalizer.root, source)
        layout, default = layout_of(folder, source), _default_caption(source)
        masks = Folder(Path(source.mask_folder).absolute()) if source.mask_folder else None

        def find() -> list[Entry]:
            entries = in_folder(folder, layout, normalizer, source.encoding, default)
            return with_masks(entries, masks) if masks else entries

        state = [folder.state(), default, source.caption_extension, source.recursive]
        state += [str(masks.path), masks.state()] if masks else []
        yield list_once(folder.path, layout, json.dumps(state), find, normalizer, captions)


def layout_of(folder: Folder, source: Source) -> FolderLayout:
    if source.layout == "kohya":
        raise SourceError(f"'layout: kohya' needs folders such as 10_dog in {folder.path}.")
    return _heeding_captions(folder.layout(source.layout), source)


def _heeding_captions(layout: FolderLayout, source: Source) -> FolderLayout:
    has_own = source.default_caption is not None or source.caption_extension
    return "files" if layout == "folders" and source.layout == "auto" and has_own else layout


def _default_caption(source: Source) -> str | None:
    """A trigger word can stand alone."""
    has_trigger = isinstance(source, ImageSource) and source.trigger
    return "" if source.default_caption is None and has_trigger else source.default_caption


def _refuse_missing_captions(folder: Folder, source: Source) -> None:
    if not folder.images:
        raise SourceError(f"{folder.path} holds no images of its own.")
    if _default_caption(source) is None:
        raise SourceError(
            f"no image in {folder.path} has a caption beside it, as a "
            f"{source.caption_extension or '.txt or .json'} file of the same name.{folder.hint()} "
            "To caption each with the name of its folder, give the source 'layout: folders'; or "
            "give it a 'default_caption'."
        )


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
