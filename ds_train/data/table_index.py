"""Indexes a table in stretches of rows, which then serve as its shards."""

import hashlib
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ds_train.data.caching import file_identity, read_or_build
from ds_train.data.index import identity_of, write_index
from ds_train.data.records.images import is_image, upright_size
from ds_train.data.records.normalize import Picture
from ds_train.data.samples import Member
from ds_train.data.sources.table import Table
from ds_train.errors import SkipSample
from ds_train.files import cache_file

TABLE_INDEX_VERSION = 1
STRETCH_ROWS = 5000  # part of the data order, so it must never change
_HASHED_BYTES = 65_536  # of a stored picture: enough to tell it from others, without reading all


@dataclass(frozen=True)
class Stretch:
    table: Table
    rows: range

    def index_file(self) -> Path:
        table = self.table
        settings = [
            str(table.root),
            table.columns,
            table.first_row,
            self.rows.start,
            len(self.rows),
            *table.picture_columns,
        ]
        identity = f"{file_identity(table.file)}\n{json.dumps(settings)}"
        return cache_file(f"table-index-v{TABLE_INDEX_VERSION}", identity)


class StretchSummary(NamedTuple):
    digest: str
    """Of its rows' content, so a table that is moved or copied keeps it."""
    missing: list[str]
    """Image files that its rows name, but that could not be used."""


def stretches(table: Table, num_rows: int) -> list[Stretch]:
    rows = range(num_rows)
    return [Stretch(table, rows[start:][:STRETCH_ROWS]) for start in rows[::STRETCH_ROWS]]


def summarize_stretch(stretch: Stretch) -> StretchSummary:
    """Indexes the rows, unless the cache has them and no missing picture has turned up since."""
    file = stretch.index_file()

    def read() -> StretchSummary:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            return StretchSummary(str(arrays["digest"]), arrays["missing"].tolist())

    summary = read_or_build(read, lambda: _index(stretch, file))
    if any(_member(Path(path)).width for path in summary.missing):
        _index(stretch, file)
        return read()
    return summary


def _index(stretch: Stretch, file: Path) -> None:
    table = stretch.table
    samples, hashes, identities, problems, missing = [], [], [], [], []
    for row in stretch.rows:
        members: dict[str, Member] = {}
        content, problem = b"", ""
        try:
            stored = table.stored_record(row)
            content = json.dumps(stored, sort_keys=True, default=_stand_in).encode()
            for field, held in table.files_of(stored).items():
                if isinstance(held, bytes) and not is_image(field):
                    members[field] = Member(0, len(held), 0, 0)
                    continue
                members[field] = _member(held)
                if not members[field].width:
                    missing += [str(held)] if isinstance(held, Path) else []
                    raise SkipSample(_why_unusable(held))
        except SkipSample as reason:
            problem = str(reason)
        samples.append((table.key(row), members))
        hashes.append(identity_of(content))
        identities.append(identity_of(table.holdout_basis(row, content)))
        problems.append(problem)
    write_index(
        file,
        samples,
        hashlib.sha256(np.array(hashes, "<f8").tobytes()).hexdigest(),
        identities=np.array(identities),
        problems=np.array(problems),
        missing=np.array(missing, str),
    )


def _member(picture: Picture) -> Member:
    if isinstance(picture, bytes):
        return Member(0, len(picture), *upright_size(io.BytesIO(picture)))
    if not os.path.isfile(picture):  # noqa: PTH113 (Path.is_file raises for over-long names)
        return Member(0, 0, 0, 0)
    try:
        with picture.open("rb") as file:
            return Member(0, picture.stat().st_size, *upright_size(file))
    except OSError:
        return Member(0, 0, 0, 0)


def _why_unusable(picture: Picture) -> str:
    if isinstance(picture, bytes):
        return "its image is not a readable picture"
    if os.path.exists(picture):  # noqa: PTH110
        return f"its image {picture} is not a readable picture"
    return f"its image {picture} does not exist (paths start at the source's root)"


def _stand_in(value: Any) -> str:
    if isinstance(value, bytes):
        return f"{len(value)} {hashlib.sha256(value[:_HASHED_BYTES]).hexdigest()}"
    return str(value)
