"""Reads a folder, or a list of a `META` file, in place.

It is listed once as a table, whose rows hold each sample's text files and the paths of its images.
"""

import base64
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ds_train.checkpoint.migrate import as_first_listed
from ds_train.data.records.normalize import ImageRef, Normalizer
from ds_train.data.sources import splits
from ds_train.data.sources.folders.entries import CaptionOptions, Entry, field_of, text_files
from ds_train.data.sources.reader import identity_of
from ds_train.data.sources.tables.files import SCHEMA, Row, write_rows, written_once
from ds_train.data.sources.tables.reader import Table, TableReader
from ds_train.errors import SkipSample
from ds_train.files import cache_file
from ds_train.recipe.data_schema import MASK, FolderLayout

_READ_AS = {
    "files": "images with caption files beside them",
    "metadata": "the images that its metadata names",
    "folders": "images captioned by the names of their folders",
    "pairs": "edits",
    "preferences": "pairs of a chosen and a rejected image",
}


@dataclass(frozen=True)
class Listing(Table):
    normalizer: Normalizer = Normalizer(Path())  # noqa: RUF009 (it is frozen)
    layout: FolderLayout | None = None
    """None for a `META` list."""

    def strays(self) -> list[tuple[str, str]]:
        """Each file that belongs to no sample, and why."""
        return json.loads(self.rows.schema.metadata[b"strays"])

    def multiline(self) -> list[str]:
        """The samples whose caption file was taken whole, though it has several lines."""
        return json.loads(self.rows.schema.metadata[b"multiline"])

    def notes(self, is_stated: bool) -> Iterator[str]:
        """A layout that the source states is named only as a heading."""
        if self.layout and (self.strays() or self.multiline() or not is_stated):
            yield f"{self.name} is read as {_READ_AS[self.layout]} (layout: {self.layout})."
        if strays := self.strays():
            yield f"  {len(strays):,} file(s) are ignored, such as {': '.join(strays[0])}."
        if long := self.multiline():
            yield (
                f"  {len(long):,} caption(s) have several lines, such as that of {long[0]}. If "
                "that is wrong, give the source 'lines: first' or 'lines: each'."
            )


@dataclass(frozen=True)
class FolderReader(TableReader):
    table: Listing

    def _files_of(self, stored: dict[str, Any]) -> dict[str, ImageRef]:
        if "problem" in stored:
            raise SkipSample(stored["problem"])
        paths = {field: self.normalizer.root / path for field, path in stored["pictures"].items()}
        held = {field: base64.b64decode(text) for field, text in stored.get("held", {}).items()}
        texts = {f: text.encode(errors="surrogateescape") for f, text in stored["texts"].items()}
        masks = {field: Path(path) for field, path in stored.get("masks", {}).items()}
        return {**paths, **masks, **held, **texts}

    def _content_of(self, stored: dict[str, Any]) -> bytes:
        """The masks' folder may move. Their checksums still count."""
        return super()._content_of(as_first_listed({k: stored[k] for k in stored if k != "masks"}))

    def _split_of(self, stored: dict[str, Any]) -> str:
        return splits.of_record(json.loads(stored.get("texts", {}).get("json", "{}")))

    def _identity_of(self, key: str, content: bytes) -> float:
        return identity_by_name(key)

    def _is_watched(self, held: ImageRef) -> bool:
        """A folder is listed again when one of its own images changes."""
        if not isinstance(held, Path):
            return False
        is_own = held.is_relative_to(self.normalizer.root) and ".." not in held.parts
        return not (self.table.layout and is_own)


def list_once(
    name: Path,
    layout: FolderLayout | None,
    state: str,
    find: Callable[[], list[Entry]],
    normalizer: Normalizer,
    options: CaptionOptions,
) -> Listing:
    """`state` changes with what `find` would give."""

    def write() -> None:
        found = find()
        # Folders are sorted by subject, but a limit takes the first samples, and training shuffles
        # only a window of them. By hash, a new image leaves the others in their order.
        entries = sorted((entry for entry in found if not entry.is_stray), key=_rank)
        row_of = partial(_row, root=normalizer.root, options=options, with_sizes=bool(layout))
        with ThreadPoolExecutor() as pool:  # which hides the latency of a network's file system
            parts = [entries[first : first + 256] for first in range(0, len(entries), 256)]
            rows = [row for part in pool.map(lambda p: [*map(row_of, p)], parts) for row in part]
        pairs = list(zip(entries, rows, strict=True))
        facts = {
            "strays": [(entry.name, entry.problem) for entry in found if entry.is_stray],
            "multiline": [entry.name for entry, row in pairs if _is_multiline(entry, row)],
        }
        stored = (
            Row(_printable(entry.name).decode(), json.dumps(row).encode()) for entry, row in pairs
        )
        write_rows(file, stored, SCHEMA.with_metadata({k: json.dumps(facts[k]) for k in facts}))

    file = cache_file("listings-v3", f"{layout}\n{state}\n{normalizer}\n{options}", ".arrow")
    return Listing(name, file.name, written_once(file, write), 0, normalizer, layout)


def identity_by_name(name: str) -> float:
    """So that fixing a caption never moves a validation image into training."""
    return identity_of(_printable(name))


def _printable(name: str) -> bytes:
    return name.encode(errors="backslashreplace")


def _rank(entry: Entry) -> bytes:
    return hashlib.sha256(_printable(entry.name)).digest()


def _is_multiline(entry: Entry, row: dict[str, Any]) -> bool:
    return bool(entry.caption_file) and "\n" in row.get("texts", {}).get("txt", "")


def _row(entry: Entry, root: Path, options: CaptionOptions, with_sizes: bool) -> dict[str, Any]:
    """The digest hashes all but its masks, so the rest is the same in a copy of the folder."""
    try:
        texts = text_files(entry, options, needs_caption=False)
    except SkipSample as reason:
        return {"problem": str(reason)}
    paths = {field: path for field, path in entry.images.items() if isinstance(path, Path)}
    sizes = []
    for path in paths.values() if with_sizes else ():
        with suppress(OSError):  # indexing names it
            sizes.append(path.stat().st_size)
    held = {
        f: base64.b64encode(i).decode() for f, i in entry.images.items() if isinstance(i, bytes)
    }
    masks = {field_of(entry.mask, f"{MASK}."): str(entry.mask)} if entry.mask else {}
    return {
        "texts": {field: text.decode(errors="surrogateescape") for field, text in texts.items()},
        "pictures": {f: str(path).removeprefix(f"{root}{os.sep}") for f, path in paths.items()},
        "sizes": sizes,
    } | {key: value for key, value in (("held", held), ("masks", masks)) if value}
