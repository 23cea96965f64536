"""Parquet files at a URL, which are fetched one row group at a time, as training reaches them."""

import hashlib
import io
import mmap
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from ds_train.data.sources.caching import read_or_build
from ds_train.data.sources.remote import Url, open_download
from ds_train.errors import UserError, first_line
from ds_train.files import cache_file, replacing

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8  # the footer's length, and the magic number


@dataclass(frozen=True)
class RowGroup:
    url: Url
    number: int
    num_rows: int
    digest: str
    """Of the file's footer, which has each column's size and extremes."""

    def __str__(self) -> str:
        return f"row group {self.number} of {self.url}"

    def mapped(self) -> pa.BufferReader:
        """In Arrow's stream format. The processes of a host share one download."""
        with open_download(f"{self.url.identity()}\n{self.number}", self._download) as file:
            return pa.BufferReader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def _download(self, out: IO[bytes]) -> None:
        file = parquet.ParquetFile(_Ranges(self.url), metadata=_footer(self.url)[0])
        rows = file.read_row_group(self.number, use_threads=False)
        with pa.ipc.new_stream(out, rows.schema) as writer:
            writer.write_table(rows)


def row_groups(url: Url) -> list[RowGroup]:
    metadata, digest = _footer(url)
    sizes = (metadata.row_group(number).num_rows for number in range(metadata.num_row_groups))
    return [RowGroup(url, n, size, f"{digest} {n}") for n, size in enumerate(sizes) if size]


@lru_cache(maxsize=64)
def _footer(url: Url) -> tuple[parquet.FileMetaData, str]:
    file = cache_file("footers-v1", url.identity(), ".parquet")
    try:
        metadata = read_or_build(lambda: parquet.read_metadata(file), lambda: _fetch(url, file))
    except (OSError, ValueError) as error:
        raise UserError(f"{url} is not a complete parquet file: {first_line(error)}") from None
    return metadata, hashlib.sha256(file.read_bytes()).hexdigest()


def _fetch(url: Url, file: Path) -> None:
    """The footer alone. Arrow would guess at its length, and fetch far more of a small file."""
    end = url.size() - _TRAILER_BYTES
    (trailer,) = url.read([(end, _TRAILER_BYTES)]) if end > 0 else [b""]
    if not trailer.endswith(_MAGIC) or (length := int.from_bytes(trailer[:4], "little")) > end:
        raise ValueError("it has no footer.")
    with replacing(file) as scratch:
        scratch.write_bytes(_MAGIC + url.read([(end - length, length)])[0] + trailer)


class _Ranges(io.RawIOBase):
    """Fetches exactly what is read, which for Arrow is whole columns."""

    def __init__(self, url: Url) -> None:
        self._url, self._position = url, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._url.size())[whence] + offset
        return self._position

    def read(self, size: Any = -1) -> bytes:
        (content,) = self._url.read([(self._position, size)])
        self._position += size
        return content
