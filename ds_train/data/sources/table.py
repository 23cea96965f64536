"""A table's row as a sample like a shard's: a `json` file, and a file for each picture."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from ds_train.data.records.captions import parse_record
from ds_train.data.records.normalize import Picture, Splitter, read_picture
from ds_train.data.sources.table_files import SCHEMA
from ds_train.errors import UserError


@dataclass(frozen=True)
class Table:
    name: Path
    """What messages call it."""
    file: Path
    """In Arrow's stream format, as `datasets` keeps its tables."""
    root: Path
    columns: tuple[tuple[str, str], ...] = ()
    first_row: int = 0
    """How many rows the earlier files of its dataset hold."""
    picture_columns: tuple[str, ...] = ()

    @property
    def rows(self) -> pa.Table:
        return _open(self.file).rows

    @property
    def num_rows(self) -> int:
        return self.rows.num_rows

    def key(self, row: int) -> str:
        rows = self.rows
        return (
            rows["place"][row].as_py() if rows.schema == SCHEMA else f"row {self.first_row + row}"
        )

    def stored_record(self, row: int) -> dict[str, Any]:
        rows, features = _open(self.file)
        (record,) = rows.slice(row, 1).to_pylist()
        if rows.schema == SCHEMA:
            return parse_record(record["record"])
        return _decoded(record, features)

    @property
    def splitter(self) -> Splitter:
        features = _open(self.file).features
        declared = tuple(name for name, kind in features.items() if _kind(_item(kind)) == "Image")
        return Splitter(self.name, self.root, self.columns, self.picture_columns, declared)

    def files_of(self, stored: dict[str, Any]) -> dict[str, Picture]:
        """By field. A picture may still be a path."""
        splitter = self.splitter
        record, pictures = splitter.split(splitter.renamed(stored))
        return {"json": record, **pictures}

    def holdout_basis(self, row: int, content: bytes) -> bytes:
        """What decides the row's side of a holdout."""
        return content


class Row(NamedTuple):
    table: Table
    number: int

    def read(self, fields: Collection[str]) -> dict[str, bytes]:
        files = self.table.files_of(self.table.stored_record(self.number))
        return {f: read_picture(each) for f, each in files.items() if f in fields or f == "json"}


class _Opened(NamedTuple):
    rows: pa.Table
    features: dict[str, Any]


@lru_cache(maxsize=512)
def _open(file: Path) -> _Opened:
    try:
        with pa.memory_map(str(file)) as mapped:
            rows = pa.ipc.open_stream(mapped).read_all()
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{file} is missing or damaged: {error}") from None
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
    """Class numbers become their names, and JSON text its value. Pictures stay encoded."""
    if _kind(feature := _item(feature)) == "Value" or not feature:
        return value
    if isinstance(value, list):
        return [_decoded(item, feature) for item in value]
    if isinstance(value, dict):
        return {name: _decoded(item, feature.get(name)) for name, item in value.items()}
    if _kind(feature) == "ClassLabel" and isinstance(value, int):
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    return json.loads(value) if _kind(feature) == "Json" and value else value
