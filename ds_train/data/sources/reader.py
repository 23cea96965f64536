"""What every kind of source comes down to: shards whose rows can be read in any order."""

import hashlib
import io
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from ds_train.data.records.images import is_image, is_uncompressed, upright_size
from ds_train.data.records.parsing import Member, is_text
from ds_train.data.sources.encoded import Header
from ds_train.data.sources.remote import Url

_WHOLE_BYTES, _END_BYTES = 2**16, 2**12


class IndexRow(NamedTuple):
    key: str
    members: dict[str, Member]
    identity: float
    """In [0, 1). It follows from the sample alone, and decides its side of a holdout."""
    problem: str = ""
    is_filtered: bool = False
    split: str = ""
    """The one that its name or its record states."""


class Scan(NamedTuple):
    rows: Sequence[IndexRow]
    digest: str
    """Of the names and sizes in a tar shard, or of a table's rows. Checkpoints and caches hold
    it, so it must never change. The members' checksums notice more."""
    damage: str = ""
    """Why the shard may hold less than it should."""
    note: str = ""
    """What its user should know of how it was read."""
    cache: Header | None = None
    watched: Sequence[str] = ()
    """Other files that the rows name. The index is out of date once one of them changes."""


class ShardReader(Protocol):
    """One shard. It travels to the loader's workers with each sample, so it holds no data."""

    @property
    def name(self) -> Path | Url:
        """What messages call it."""

    def identity(self) -> str:
        """Changes with the shard, and with the settings by which it is read."""

    def scan(self) -> Scan: ...

    def read(self, row: int, members: Mapping[str, Member]) -> dict[str, bytes]:
        """Those files of a row. It refuses any that are no longer as they were scanned."""


def identity_of(content: bytes) -> float:
    return int.from_bytes(hashlib.sha256(content).digest()[:6]) / 2**48


def scanned(field: str, file: IO[bytes], size: int, offset: int = 0) -> Member:
    dimensions = upright_size(file) if is_image(field) else (0, 0)
    return Member(offset, size, *dimensions, _checksum(field, file, size))


def is_unchanged(field: str, content: bytes, member: Member) -> bool:
    found = _checksum(field, io.BytesIO(content), len(content))
    return (len(content), found) == (member.num_bytes, member.checksum)


def _checksum(field: str, file: IO[bytes], size: int) -> int:
    """Any edit of a compressed image reaches its size or its ends, so the rest is left unread."""
    file.seek(0)
    head = file.read(_END_BYTES)
    if size > _WHOLE_BYTES and not is_text(field) and not is_uncompressed(head):
        file.seek(size - _END_BYTES)
    return zlib.crc32(file.read(), zlib.crc32(head))
