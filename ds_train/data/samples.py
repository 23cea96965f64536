"""A sample as a family sees it: first its index entry, then its bytes."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from ds_train.data.records.captions import in_utf8
from ds_train.data.sources.remote import Url
from ds_train.errors import FilteredOut, UserError


class Member(NamedTuple):
    """One file of a sample, inside a shard."""

    offset: int
    num_bytes: int
    width: int
    """Of the upright picture; 0 if the file is not a readable image."""
    height: int


class StoredRow(Protocol):
    def read(self, fields: Collection[str]) -> dict[str, bytes]: ...


class _WithAttributes:
    """Gives a named tuple attributes beside its fields, which programs may unpack by position."""

    def _having(self, **attributes: Any) -> Self:
        vars(self).update(attributes)
        return self

    def _replace(self, **fields: Any) -> Self:
        return super()._replace(**fields)._having(**vars(self))  # type: ignore[misc]


class _VisitFields(NamedTuple):
    shard: Path | Url
    key: str
    members: Mapping[str, Member]
    """By field: the lower-case end of the file's name, such as `jpg` or `txt`."""
    turn: int
    """How many samples its source has given before it, over all epochs."""
    entropy: tuple[int, ...]
    """Made of the seed, the source, the epoch and the number of the sample in its source."""


class Visit(_WithAttributes, _VisitFields):
    """One sample, in one epoch."""

    source: int = 0
    """The position of its source in the recipe."""
    measures: tuple[int, ...] = ()
    """What `Family.measure` gave for the sample."""
    problem: str = ""
    """Why indexing or measuring found it unusable. A family never sees such a visit."""
    is_filtered: bool = False
    """Whether that problem is only a setting that leaves it out."""
    row: StoredRow | None = None
    """Where its files come from, if not from a tar shard."""
    settings: Any = None
    """Its source's section of the recipe."""

    def rng(self) -> np.random.Generator:
        """A new generator that gives this visit the same draws on any rank or worker."""
        return np.random.default_rng(self.entropy)

    def read(self, fields: Collection[str] | None = None) -> "Sample":
        """All its files, or those of the given fields."""
        fields = self.members.keys() if fields is None else fields
        if self.row is not None:
            return Sample(self, self.row.read(fields))
        spans = [self.members[field][:2] for field in fields]
        shard = self.shard
        contents = shard.read(spans) if isinstance(shard, Url) else _read_spans(shard, spans)
        files = dict(zip(fields, contents, strict=True))
        encoding = self.settings and self.settings.encoding
        return Sample(self, in_utf8(files, encoding) if encoding else files)


def _read_spans(shard: Path, spans: Sequence[tuple[int, int]]) -> list[bytes]:
    try:
        with shard.open("rb", buffering=0) as file:
            contents = [os.pread(file.fileno(), length, offset) for offset, length in spans]
    except OSError as error:
        raise UserError(f"{shard} can no longer be read: {error.strerror}.") from None
    if sum(map(len, contents)) < sum(length for _, length in spans):
        raise UserError(f"{shard} was shortened during the run. Restore it.")
    return contents


@dataclass(frozen=True)
class Sample:
    visit: Visit
    files: Mapping[str, bytes]


class _CostFields(NamedTuple):
    tokens: int
    """What counts against `train.batch_tokens` and `train.micro_batch_tokens`."""
    work: float
    """The time it takes, in any unit. Ranks are balanced by it."""
    group: str = ""
    """The start-up summary counts samples by this..."""
    bucket: str = ""
    """...and, within a group, by this."""


class Cost(_WithAttributes, _CostFields):
    tiles: int = 0
    """What counts against `train.micro_batch_tiles`."""

    def __new__(
        cls, tokens: int, work: float, group: str = "", bucket: str = "", tiles: int = 0
    ) -> Self:
        cost = tuple.__new__(cls, (tokens, work, group, bucket))
        cost.tiles = tiles
        return cost


class _SkippedFields(NamedTuple):
    shard: str
    key: str
    reason: str


class Skipped(_WithAttributes, _SkippedFields):
    is_faulty: bool = True
    """And not just filtered out by a setting."""

    @classmethod
    def of(cls, visit: Visit, reason: object) -> "Skipped":
        is_filtered = visit.is_filtered or isinstance(reason, FilteredOut)
        return cls(str(visit.shard), visit.key, str(reason))._having(is_faulty=not is_filtered)
