"""JSON, JSONL and CSV files, copied once to an Arrow file whose rows can be read in any order.

Each row keeps its record as JSON text. Arrow's own readers would give every column one type, which
turns the answer `007` into 7 and refuses an `image` that is a path here and a list there.
"""

import codecs
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa
from filelock import FileLock

from ds_train.data.records.parsing import MAX_RECORD_BYTES, TOO_DEEP, TOO_LARGE
from ds_train.data.sources.caching import file_identity, read_or_build
from ds_train.data.sources.tables.csv_files import csv_records
from ds_train.errors import UserError
from ds_train.files import cache_file, read_text, replacing

SCHEMA = pa.schema({"place": pa.string(), "record": pa.large_binary(), "problem": pa.string()})
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


class Row(NamedTuple):
    place: str
    """Where a person finds it, such as "line 7"."""
    record: bytes
    problem: str = ""


def as_arrow_file(path: Path, encoding: str | None, names: Collection[str]) -> Path:
    file = cache_file("records-v2", f"{file_identity(path)}\n{encoding}\n{sorted(names)}", ".arrow")
    return written_once(file, lambda: write_rows(file, read_rows(path, encoding, names)))


def written_once(file: Path, write: Callable[[], None]) -> Path:
    file.parent.mkdir(exist_ok=True)
    with FileLock(file.with_suffix(".lock")):  # one rank copies, and the others wait
        read_or_build(lambda: pa.ipc.open_stream(pa.memory_map(str(file))).read_all(), write)
    return file


def write_rows(file: Path, rows: Iterator[Row], schema: pa.Schema = SCHEMA) -> None:
    with replacing(file) as scratch, pa.ipc.new_stream(str(scratch), schema) as writer:
        while batch := list(itertools.islice(rows, 1000)):
            writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=schema))


def read_rows(path: Path, encoding: str | None, names: Collection[str] = ()) -> Iterator[Row]:
    """`names` are columns that the user has mapped, by which a header can be told from a title."""
    if path.suffix.lower() in (".csv", ".tsv"):
        records = csv_records(path, encoding, names)
        rows = (Row(f"line {line}", json.dumps(record).encode()) for line, record in records)
        yield from map(_within_limit, rows)
    else:
        yield from map(_within_limit, _json_rows(path))


def _within_limit(row: Row) -> Row:
    return Row(row.place, b"", TOO_LARGE) if len(row.record) > MAX_RECORD_BYTES else row


def _json_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        lines = enumerate(_lines(file), start=1)
        rows = (Row(f"line {number}", line) for number, line in lines if line)
        first = next(rows, None)
        # UTF-16 has NUL bytes, and reading the file whole names that fault once.
        if first and (first.record == b"{" or first.record[:1] == b"[" or b"\0" in first.record):
            yield from _listed_rows(path)
        elif first:
            yield first  # a line that is not valid JSON is skipped by name, when it is read
            yield from rows


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    """Of a line beyond the limit, only enough to show that it is."""
    while line := file.readline(MAX_RECORD_BYTES + 1):
        if len(line) <= MAX_RECORD_BYTES:
            yield line.removeprefix(codecs.BOM_UTF8).strip()
            continue
        yield line.removeprefix(codecs.BOM_UTF8).ljust(len(line))
        while line and not line.endswith(b"\n"):
            line = file.readline(2**20)


def _listed_rows(path: Path) -> Iterator[Row]:
    """Each record keeps its own text, so that no number in it is respelled."""
    text, decoder = read_text(path).rstrip(), json.JSONDecoder()
    is_list = text.lstrip().startswith("[")
    at, last = (text.index("[") + 1, "]") if is_list else (0, "")
    for number in itertools.count(1):
        start = _BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]
        if text[start : start + 2] == last:
            return
        try:
            _, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, getattr(error, "pos", start)) + 1
            cause = TOO_DEEP if isinstance(error, RecursionError) else getattr(error, "msg", error)
            raise UserError(
                f"{path}:{line}: cannot read this line: {cause}. "
                "The file should hold one list of records, or one record on each line."
            ) from None
        yield Row(f"record {number}", text[start:at].encode())
