"""CSV and TSV files as people and spreadsheets save them. Every cell stays text."""

import csv
import itertools
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.data.records import columns
from ds_train.data.records.parsing import MAX_RECORD_BYTES
from ds_train.errors import UserError
from ds_train.files import read_text

_ROWS_SEARCHED = 50  # for the header
_KNOWN = frozenset(
    (*columns.OF_CONVERSATIONS, *columns.INSTRUCTIONS, *columns.NAMED_IMAGES, *columns.PATHS)
)


class _Header(NamedTuple):
    """The likeliest sorts last."""

    num_known: int
    num_names: int
    line: int
    delimiter: str


def csv_records(
    path: Path, encoding: str | None, mapped: Collection[str]
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row's first line, and its cells by the header's names."""
    csv.field_size_limit(2 * MAX_RECORD_BYTES)
    fix = "Save it as UTF-8, or set the source's 'encoding'."
    lines = read_text(path, encoding, fix).split("\n")
    if lines[0].lower().startswith("sep="):  # a note to Excel
        lines[0] = ""
    known = _KNOWN | {name.lower() for name in mapped}
    delimiters = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
    header = max((_header(lines, each, known) for each in delimiters), key=lambda each: each[:2])
    lines[: header.line] = [""] * header.line
    is_plain = header.delimiter == "\t" and not _is_quoted(lines)
    reader = _reader(lines, header.delimiter, is_plain)
    names: list[str] = []
    line = 1  # where the next row starts
    try:
        for cells in reader:
            if not _extent(cells):
                pass
            elif not names:
                names = _column_names(cells, f"{path}:{line}")
            elif _extent(cells) > len(names):
                raise UserError(
                    f"{path}:{line}: this row has {len(cells)} cells, but the header has "
                    f"{len(names)}. Put quotes around cells that hold a {header.delimiter!r}."
                )
            else:
                pairs = zip(names, itertools.chain(cells, itertools.repeat("")), strict=False)
                yield line, {name: _value(cell) for name, cell in pairs if name}
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}:{line}: invalid CSV: {error}. Check this row's quotes.") from None


def _reader(
    lines: Iterable[str], delimiter: str, is_plain: bool = False, strict: bool = True
) -> Any:
    return csv.reader(
        (line + "\n" for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        strict=strict,
    )


def _header(lines: Sequence[str], delimiter: str, known: Collection[str]) -> _Header:
    """A title or a note above the header fills fewer cells than the rows below it do."""
    reader, rows, line = _reader(lines, delimiter, strict=False), list[tuple[int, list[str]]](), 0
    with suppress(csv.Error):  # reading the rows names it
        for cells in itertools.islice(reader, _ROWS_SEARCHED):
            rows += [(line, cells)] * bool(_extent(cells))
            line = reader.line_num
    if not rows:
        return _Header(0, 0, 0, delimiter)
    width = statistics.median_high(_extent(cells) for _, cells in rows)
    found, full = list[_Header](), list[_Header]()
    for line, cells in rows:
        names = [name for cell in cells if (name := cell.strip().lower())]
        found.append(_Header(len({*names}.intersection(known)), len(names), line, delimiter))
        if _extent(cells) >= width and len(names) >= min(width, 2):
            full.append(found[-1])
        if len(full) == 3:
            break
    best = max(found, key=lambda each: (each.num_known, each in full[:1] and each.num_names > 1))
    return best if best.num_known else next(iter(full), found[0])


def _is_quoted(lines: Sequence[str]) -> bool:
    """TSV has no quoting, yet spreadsheets and pandas quote its cells as they do in CSV. They quote
    each cell that has a quote in it, and a plain cell only if they quote the header too."""
    rows = [line.split("\t") for line in lines if line.strip()]
    if not rows or rows[0][0].startswith('"'):
        return True
    if any(len(row) < len(rows[0]) for row in rows) or len(rows[0]) == 1:
        with suppress(csv.Error):  # a quoted cell may span lines
            parsed = [cells for cells in _reader(lines, "\t") if _extent(cells)]
            if len(parsed) < len(rows) and all(len(cells) == len(rows[0]) for cells in parsed):
                return True
    for cell in (cell.strip() for row in rows if len(row) <= len(rows[0]) for cell in row):
        is_whole = len(cell) > 1 and cell[0] == cell[-1] == '"'
        is_needed = not cell[1:-1] or any(mark in cell[1:-1] for mark in '",;')
        if '"' in cell and not (is_whole and is_needed and '"' not in cell[1:-1].replace('""', "")):
            return False
    return True


def _extent(cells: Sequence[str]) -> int:
    """Spreadsheets pad every row to the widest."""
    return max((number for number, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def _value(cell: str) -> str | None:
    """Spaces around one line are padding, but those before several may be indentation."""
    return (cell if "\n" in cell.strip() else cell.strip()) or None


def _column_names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{place}: two columns are named '{repeated[0]}'. Rename one.")
    return names
