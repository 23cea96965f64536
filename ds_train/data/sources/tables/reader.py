"""Reads a table. A row becomes a sample like a shard's: a `json` file, and its images."""

import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ds_train.data.records.images import is_image
from ds_train.data.records.normalize import IS_A_URL, ImageRef, Normalizer, as_json
from ds_train.data.records.parsing import Member, parse_record
from ds_train.data.sources import splits
from ds_train.data.sources.reader import (
    IndexRow,
    Scan,
    ShardReader,
    identity_of,
    is_unchanged,
    scanned,
)
from ds_train.data.sources.remote import Url
from ds_train.data.sources.tables.files import SCHEMA
from ds_train.data.sources.tables.parquet import RowGroup
from ds_train.errors import FilteredOut, SkipSample, UserError

T = TypeVar("T", bound="Table")
SHARD_ROWS = 5000  # part of the data order, so it must never change
_HASHED_BYTES = 65_536  # of a stored image: enough to tell it from others, without reading all


@dataclass(frozen=True)
class Table:
    name: Path | Url
    identity: str
    """Changes with its rows."""
    store: Path | RowGroup
    """A file is in Arrow's stream format, as `datasets` keeps its tables."""
    first_row: int = 0
    """How many rows the earlier parts of its dataset hold."""

    @property
    def rows(self) -> pa.Table:
        return _open(self.store).rows

    @property
    def num_rows(self) -> int:
        return self.store.num_rows if isinstance(self.store, RowGroup) else self.rows.num_rows

    @property
    def image_columns(self) -> tuple[str, ...]:
        """Those that its dataset declares to be images."""
        features = _open(self.store).features
        return tuple(name for name, kind in features.items() if _kind(_item(kind)) == "Image")

    def key(self, row: int) -> str:
        rows = self.rows
        is_copied = rows.schema == SCHEMA
        return rows["place"][row].as_py() if is_copied else f"row {self.first_row + row}"

    def stored_record(self, row: int) -> dict[str, Any]:
        rows, features = _open(self.store)
        (record,) = rows.slice(row, 1).to_pylist()
        if rows.schema != SCHEMA:
            return _decoded(record, features)
        if record["problem"]:
            raise SkipSample(record["problem"])
        return parse_record(record["record"])


@dataclass(frozen=True)
class TableReader:
    table: Table
    rows: range
    normalizer: Normalizer

    @property
    def name(self) -> Path | Url:
        return self.table.name

    def identity(self) -> str:
        return f"{self.table.identity}\n{self.rows}\n{self.normalizer}"

    def scan(self) -> Scan:
        rows, hashes, watched = [], [], list[str]()
        for row in self.rows:
            key, members, content, problem = self.table.key(row), {}, b"", ""
            is_filtered = False
            split = splits.of_sample(key)
            try:
                content = self._content_of(stored := self.table.stored_record(row))
                split = split or self._split_of(stored)
                files = self._files_of(stored)
                watched += (str(held) for held in files.values() if self._is_watched(held))
                for field, held in files.items():
                    members[field] = _member(field, held)
            except SkipSample as reason:
                problem, is_filtered = str(reason), isinstance(reason, FilteredOut)
            rows.append(
                IndexRow(key, members, self._identity_of(key, content), problem, is_filtered, split)
            )
            hashes.append(identity_of(content))
        digest = hashlib.sha256(np.array(hashes, "<f8").tobytes()).hexdigest()
        return Scan(rows, digest, watched=list(dict.fromkeys(watched)))

    def read(self, row: int, members: Mapping[str, Member]) -> dict[str, bytes]:
        held = self._files_of(self.table.stored_record(self.rows[row]))
        return {field: _read(field, held.get(field, b""), members[field]) for field in members}

    def _files_of(self, stored: dict[str, Any]) -> dict[str, ImageRef]:
        """By field. An image may still be a path."""
        record = self.normalizer.split(stored, self.table.image_columns)
        return {"json": as_json(record.values), **record.images}

    def _content_of(self, stored: dict[str, Any]) -> bytes:
        return json.dumps(stored, sort_keys=True, default=_stand_in).encode()

    def _split_of(self, stored: dict[str, Any]) -> str:
        return splits.of_record(stored)

    def _identity_of(self, key: str, content: bytes) -> float:
        return identity_of(content)

    def _is_watched(self, held: ImageRef) -> bool:
        return isinstance(held, Path)


def shard_rows(num_rows: int) -> list[range]:
    rows = range(num_rows)
    return [rows[start:][:SHARD_ROWS] for start in rows[::SHARD_ROWS]]


def _member(field: str, held: ImageRef) -> Member:
    if isinstance(held, bytes):
        member = scanned(field, io.BytesIO(held), len(held))
        if is_image(field) and not member.width:
            raise SkipSample("its image is not readable")
        return member
    if not os.path.exists(held):  # noqa: PTH110 (Path.exists raises for over-long names)
        if ":/" in str(held):
            raise SkipSample(IS_A_URL)
        raise SkipSample(
            f"its image {held} does not exist (paths start at the source's root, or --root)"
        )
    with suppress(OSError):
        if held.is_file():  # opening a pipe would wait for ever
            with held.open("rb") as file:
                if (member := scanned(field, file, held.stat().st_size)).width:
                    return member
    raise SkipSample(f"its image {held} is not readable")


def _read(field: str, held: ImageRef, member: Member) -> bytes:
    try:
        content = held if isinstance(held, bytes) else held.read_bytes()
    except OSError as error:
        assert isinstance(held, Path)
        # One that was deleted from among others is skipped. If all are gone, the source is.
        if isinstance(error, FileNotFoundError) and any(held.parent.glob(f"*{held.suffix}")):
            raise SkipSample(f"its image {held} cannot be read: {error.strerror}") from None
        raise UserError(f"{held} can no longer be read: {error.strerror}.") from None
    if not is_unchanged(field, content, member):
        which = f"image {held}" if isinstance(held, Path) else f".{field} file"
        raise SkipSample(f"its {which} has changed during the run")
    return content


def _stand_in(value: Any) -> str:
    if isinstance(value, bytes):
        return f"{len(value)} {hashlib.sha256(value[:_HASHED_BYTES]).hexdigest()}"
    return str(value)


class _Opened(NamedTuple):
    rows: pa.Table
    features: dict[str, Any]


@lru_cache(maxsize=512)
def _open(store: Path | RowGroup) -> _Opened:
    try:
        source = store.mapped() if isinstance(store, RowGroup) else pa.memory_map(str(store))
        with source:
            rows = pa.ipc.open_stream(source).read_all()
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{store} is missing or damaged: {error}") from None
    described = json.loads((rows.schema.metadata or {}).get(b"huggingface", "{}"))
    return _Opened(rows, described.get("info", {}).get("features") or {})


def _kind(feature: Any) -> Any:
    return feature.get("_type") if isinstance(feature, dict) else None


def _item(feature: Any) -> Any:
    """What a list holds. Releases of `datasets` describe lists in several ways."""
    if isinstance(feature, list):
        return feature[0]
    return feature["feature"] if _kind(feature) in ("List", "LargeList", "Sequence") else feature


def _decoded(value: Any, feature: Any) -> Any:
    """Class numbers become their names, and JSON text its value. Images stay encoded."""
    if _kind(feature := _item(feature)) == "Value" or not feature:
        return value
    if isinstance(value, list):
        return [_decoded(item, feature) for item in value]
    if isinstance(value, dict):
        return {name: _decoded(item, feature.get(name)) for name, item in value.items()}
    if _kind(feature) == "ClassLabel" and isinstance(value, int):
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    return json.loads(value) if _kind(feature) == "Json" and value else value


def streamed_group(reader: ShardReader) -> tuple[RowGroup, int] | None:
    """With its number of rows in use, for a shard that is not fetched until it is needed."""
    if isinstance(reader, TableReader) and isinstance(reader.table.store, RowGroup):
        return reader.table.store, len(reader.rows)
    return None


def within_limit(tables: Iterable[T], limit: int | None) -> Iterator[tuple[T, int]]:
    """Each table with its number of rows in use. Those past the limit are never opened."""
    for table in tables:
        yield table, (count := min(table.num_rows, limit or table.num_rows))
        if limit is not None and (limit := limit - count) == 0:
            return
