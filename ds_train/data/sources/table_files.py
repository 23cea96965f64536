"""JSON, JSONL and CSV files, copied once to an Arrow file whose rows can be read in any order.

Each row keeps its record as JSON text. Arrow's own readers would give every column one type, which
turns the answer `007` into 7 and refuses an `image` that is a path here and a list there.
"""

import codecs
import csv
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock

from ds_train.data.caching import file_identity, read_or_build
from ds_train.errors import UserError
from ds_train.files import cache_file, read_text, replacing

RECORDS_VERSION = 1
SCHEMA = pa.schema({"place": pa.string(), "record": pa.large_binary()})
_MAX_CELL_CHARACTERS = 2**27

Row = tuple[str, bytes]  # where a person finds it, such as "line 7", and its JSON


def as_arrow_file(path: Path, encoding: str | None = None) -> Path:
    identity = "\n".join(filter(None, [file_identity(path), encoding]))
    file = cache_file(f"records-v{RECORDS_VERSION}", identity, ".arrow")
    return written_once(file, lambda: write_rows(file, read_rows(path, encoding)))


def written_once(file: Path, write: Callable[[], None]) -> Path:
    file.parent.mkdir(exist_ok=True)
    # One rank copies and the others wait: a second copy would outdate the index of the first.
    with FileLock(file.with_suffix(".lock")):
        read_or_build(lambda: pa.ipc.open_stream(pa.memory_map(str(file))).read_all(), write)
    return file


def write_rows(file: Path, rows: Iterator[Row], schema: pa.Schema = SCHEMA) -> None:
    with replacing(file) as scratch, pa.ipc.new_stream(str(scratch), schema) as writer:
        while batch := list(itertools.islice(rows, 1000)):
            writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=schema))


def is_csv(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def read_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    return _csv_rows(path, encoding) if is_csv(path) else _json_rows(path)


def parse_records(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{first_line + error.lineno - 1}: cannot read this line: {error.msg}. "
            "The file should hold one list of records, or one record on each line."
        ) from None


def _json_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in file)
        rows = ((f"line {number}", line) for number, line in enumerate(lines, start=1) if line)
        first = next(rows, None)
        if first and first[1].startswith(b"{") and first[1] != b"{":
            yield first  # a line that is not valid JSON is skipped by name, when it is read
            yield from rows
        elif first:
            yield from _listed_rows(path)


def _listed_rows(path: Path) -> Iterator[Row]:
    records = parse_records(read_text(path), path, first_line=1)
    for number, record in enumerate(records if isinstance(records, list) else [records], start=1):
        yield f"record {number}", json.dumps(record).encode()


def _csv_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    fix = "Save it as UTF-8, or set the source's 'encoding'."
    lines = read_text(path, encoding, fix).split("\n")
    if lines[0].startswith("sep="):  # a note to Excel
        lines[0] = ""
    header = next((line for line in lines if line.strip()), "")
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=max(",;\t", key=header.count),
        skipinitialspace=True,
        strict=True,
    )
    names: list[str] = []
    line = 1  # where the next row starts
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not names:
                names = _column_names(cells, f"{path}:{line}")
            elif any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(
                    f"{path}:{line}: this row has {len(cells)} cells, but the header has "
                    f"{len(names)}. Start the file with its header, and put quotes around cells "
                    f"that hold a {reader.dialect.delimiter!r}."
                )
            else:
                padded = itertools.chain(cells, itertools.repeat(""))
                record = {
                    name: _value(cell) for name, cell in zip(names, padded, strict=False) if name
                }
                yield f"line {line}", json.dumps(record).encode()
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{line}: invalid CSV: {error}. Check this row's quotes.") from None


def _value(cell: str) -> str | None:
    """Spaces around one line are padding, but those before several may be indentation."""
    return (cell if "\n" in cell.strip() else cell.strip()) or None


def _column_names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{place}: two columns are named '{repeated[0]}'. Rename one.")
    return names
