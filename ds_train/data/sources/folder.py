"""A folder, or a list of a `META` file, as a table whose pictures stay where they are.

Each row holds the text files that packing would write, and the paths of its pictures.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ds_train.data.caching import file_identity
from ds_train.data.records import columns
from ds_train.data.records.entries import Entry, Wording, text_files
from ds_train.data.records.normalize import Picture, Splitter
from ds_train.data.sources.folder_entries import in_folder, in_meta_list, in_other_formats
from ds_train.data.sources.folder_layouts import Folder
from ds_train.data.sources.locate import Kind, Located
from ds_train.data.sources.meta_files import read_meta
from ds_train.data.sources.table import Table
from ds_train.data.sources.table_files import SCHEMA, write_rows, written_once
from ds_train.errors import SkipSample
from ds_train.files import cache_file
from ds_train.recipe.schema import HeldOutSource, Layout

LISTINGS_VERSION = 1
_READ_AS = {
    "files": "pictures with caption files beside them",
    "metadata": "the pictures that its metadata names",
    "folders": "pictures captioned by the names of their folders",
    "pairs": "edits",
}


@dataclass(frozen=True)
class Listing(Table):
    def files_of(self, stored: dict[str, Any]) -> dict[str, Picture]:
        if "problem" in stored:
            raise SkipSample(stored["problem"])
        pictures = {field: self.root / path for field, path in stored["pictures"].items()}
        texts = {f: text.encode(errors="surrogateescape") for f, text in stored["texts"].items()}
        return pictures | texts

    def holdout_basis(self, row: int, content: bytes) -> bytes:
        """Its name, so that mending a caption never moves a held-out picture into training."""
        return self.key(row).encode()

    def notes(self) -> list[str]:
        return json.loads(self.rows.schema.metadata[b"notes"])


def open_listings(
    source: HeldOutSource,
    located: Located,
    picture_columns: tuple[str, ...],
    announce: Callable[[str], None],
) -> Iterator[Listing]:
    named = tuple(dict.fromkeys((*columns.NAMED_PICTURES, *picture_columns)))
    wording = Wording(source.lines, source.encoding)
    for path in located.paths:
        splitter = Splitter(path, path, tuple(source.columns.items()), named)
        if located.kind is Kind.FOLDER:
            folder = Folder(path)
            layout = folder.layout_to_train(source.layout)
            find = partial(_all_in, folder, layout, splitter, source.encoding)
            listing = _listing(f"{layout} {folder.state()}", find, splitter, wording, True)
            announce(f"{path} is read as {_READ_AS[layout]} (layout: {layout}).")
            for note in listing.notes():
                announce(f"  {note}")
            yield listing
            continue
        for listed in read_meta(path, source.root, source.encoding):
            splitter = replace(splitter, name=listed.path, root=listed.root)
            find = partial(in_meta_list, listed, splitter, source.encoding)
            state = f"{listed.ratio} {file_identity(listed.path)}"
            yield _listing(state, find, splitter, wording, False)


def _all_in(
    folder: Folder, layout: Layout, splitter: Splitter, encoding: str | None
) -> list[Entry]:
    return in_folder(folder, layout, splitter, encoding) + in_other_formats(folder, layout)


def _listing(
    state: str,
    find: Callable[[], list[Entry]],
    splitter: Splitter,
    wording: Wording,
    with_sizes: bool,
) -> Listing:
    """`state` changes with what `find` would give, and `with_sizes` also with the pictures."""

    def write() -> None:
        found = find()
        # Folders are sorted by subject, but a limit takes the first samples, and training shuffles
        # only a window of them. By hash, a new picture leaves the others in their order.
        entries = sorted((entry for entry in found if not entry.is_stray), key=_rank)
        row_of = partial(_row, root=splitter.root, wording=wording, with_sizes=with_sizes)
        with ThreadPoolExecutor() as pool:  # which hides the latency of a network's file system
            parts = [entries[first : first + 256] for first in range(0, len(entries), 256)]
            rows = [row for part in pool.map(lambda p: [*map(row_of, p)], parts) for row in part]
        notes = json.dumps(list(_notes(found, entries, rows)))
        places = (entry.name.encode(errors="backslashreplace").decode() for entry in entries)
        stored = zip(places, (json.dumps(row).encode() for row in rows), strict=True)
        write_rows(file, stored, SCHEMA.with_metadata({"notes": notes}))

    settings = [str(splitter.root), splitter.columns, splitter.picture_columns]
    identity = json.dumps([state, *settings, wording.lines, wording.encoding])
    file = cache_file(f"listings-v{LISTINGS_VERSION}", identity, ".arrow")
    return Listing(splitter.name, written_once(file, write), splitter.root)


def _rank(entry: Entry) -> bytes:
    return hashlib.sha256(entry.name.encode(errors="backslashreplace")).digest()


def _row(entry: Entry, root: Path, wording: Wording, with_sizes: bool) -> dict[str, Any]:
    """The fingerprint hashes it, so it names nothing that a copy of the folder would change."""
    try:
        texts = text_files(entry, wording, needs_caption=False)
    except SkipSample as reason:
        return {"problem": str(reason)}
    paths = {field: path for field, path in entry.pictures.items() if isinstance(path, Path)}
    sizes = []
    for path in paths.values() if with_sizes else ():
        with suppress(OSError):  # indexing names it
            sizes.append(path.stat().st_size)
    return {
        "texts": {field: text.decode(errors="surrogateescape") for field, text in texts.items()},
        "pictures": {f: str(path).removeprefix(f"{root}{os.sep}") for f, path in paths.items()},
        "sizes": sizes,
    }


def _notes(found: list[Entry], entries: list[Entry], rows: list[dict[str, Any]]) -> Iterator[str]:
    if strays := [entry for entry in found if entry.is_stray]:
        first = strays[0]
        yield f"{len(strays):,} file(s) are passed over, such as {first.name}: {first.problem}."
    long = [
        entry.name
        for entry, row in zip(entries, rows, strict=True)
        if entry.caption_file and "\n" in row.get("texts", {}).get("txt", "")
    ]
    if long:
        yield (
            f"{len(long):,} caption(s) have several lines, such as that of {long[0]}. If that is "
            "wrong, give the source 'lines: first' or 'lines: each'."
        )
