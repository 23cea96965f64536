"""A sample as a family sees it: first its index entry, then its bytes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ds_train.data.records.parsing import Member
from ds_train.data.sources.remote import Url
from ds_train.errors import FilteredOut
from ds_train.redaction import without_secrets

if TYPE_CHECKING:
    from ds_train.data.sources.reader import ShardReader


class Use(IntEnum):
    """Of a visit's further generators. They are part of a run, so the numbers must never change."""

    TAGS, FLIP, CROP, LORA_DROPOUT, EDITING, MASK_NOISE = range(6)


def generator_for(use: Use, entropy: tuple[int, ...]) -> np.random.Generator:
    """Apart from `Visit.rng`, so that switching one use on changes no other choice."""
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(use,)))


class Visit(NamedTuple):
    """One sample, in one epoch."""

    reader: "ShardReader"
    row: int
    key: str
    members: Mapping[str, Member]
    """By field: the lower-case end of the file's name, such as `jpg` or `txt`."""
    turn: int
    """How many samples its source has given before it, over all epochs."""
    entropy: tuple[int, ...]
    """Made of the seed, the source, the epoch and the number of the sample in its source."""
    source: int = 0
    """The position of its source in the recipe."""
    settings: Any = None
    """Its source's section of the recipe."""
    measures: tuple[int, ...] = ()
    """What `Family.measure` gave for the sample."""
    problem: str = ""
    """Why indexing or measuring found it unusable. A family never sees such a visit."""
    is_filtered: bool = False
    """Whether that problem is no fault of the data, as when a setting leaves it out."""
    is_readable: bool = True
    """False if indexing found the problem, so that it is no matter of what training needs."""
    step: int | None = None
    """How many steps come before the one that trains on it. None outside training."""
    piece: int = 0
    """Of a sample that its family splits."""
    num_pieces: int = 1
    """Above 1 in a streamed source, whose pieces were not known in time to be shuffled."""

    @property
    def shard(self) -> Path | Url:
        return self.reader.name

    def rng(self) -> np.random.Generator:
        """A new generator that gives this visit the same random numbers on any rank or worker."""
        return np.random.default_rng(self.entropy)

    def pieces(self) -> list["Visit"]:
        if self.num_pieces == 1:
            return [self]
        return [
            self._replace(piece=piece, num_pieces=1, entropy=(*self.entropy, piece))
            for piece in range(self.num_pieces)
        ]

    def read(self, fields: Collection[str] | None = None) -> "Sample":
        """All its files, or those of the given fields."""
        wanted = self.members if fields is None else {f: self.members[f] for f in fields}
        return Sample(self, self.reader.read(self.row, wanted))


@dataclass(frozen=True)
class Sample:
    visit: Visit
    files: Mapping[str, bytes]


class Cost(NamedTuple):
    tokens: int
    """What counts against `train.batch_tokens` and `train.micro_batch_tokens`."""
    work: float
    """The time it takes, in any unit. Ranks are balanced by it."""
    group: str = ""
    """The start-up summary counts samples by this..."""
    bucket: str = ""
    """...and, within a group, by this."""
    tiles: int = 0
    """What counts against `train.micro_batch_tiles`."""


class Skipped(NamedTuple):
    shard: str
    key: str
    reason: str
    is_faulty: bool = True
    """And not just filtered out by a setting."""

    @classmethod
    def of(cls, visit: Visit, reason: object) -> "Skipped":
        is_filtered = visit.is_filtered or isinstance(reason, FilteredOut)
        return cls(str(visit.shard), visit.key, str(reason), not is_filtered)

    def __str__(self) -> str:
        return f"{self.key} in {self.shard}: {self.reason}"

    def as_line(self) -> dict[str, str]:
        """For `skipped.jsonl`."""
        return {
            "shard": self.shard,
            "key": without_secrets(self.key),
            "reason": without_secrets(self.reason),
        }
