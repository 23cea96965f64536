"""Where each sample lies in a shard, how large its images are, and what a family measured of it.

Built once, then cached.
"""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ds_train.data.records.images import is_image
from ds_train.data.records.parsing import Member
from ds_train.data.samples import Sample, Visit
from ds_train.data.sources.caching import Job, read_or_build
from ds_train.data.sources.encoded import Header
from ds_train.data.sources.reader import IndexRow, Scan, ShardReader
from ds_train.errors import FilteredOut, SkipSample
from ds_train.files import cache_file, replacing

_FOLDER = "index-v3"
_LONGEST_PROBLEM = 400  # characters. A reason may quote a cell


class Summary(NamedTuple):
    """All that a start reads of an index. A shard that is moved or copied keeps it."""

    num_rows: int
    digest: str
    content: str
    """Of its members' checksums. Empty for a cache that does not state its source's."""
    damage: str = ""
    note: str = ""
    cache: Header | None = None
    splits: Mapping[str, str] = {}
    """A sample's key for each split that one states."""


class Problems(dict[int, tuple[str, bool]]):
    """By row: why it cannot be used, and whether that is only a filter."""

    def add(self, row: int, problem: str, is_filtered: bool) -> None:
        if len(problem) > _LONGEST_PROBLEM:
            problem = f"{problem[: _LONGEST_PROBLEM // 2]} ... {problem[-_LONGEST_PROBLEM // 2 :]}"
        self[row] = problem, is_filtered

    @classmethod
    def of(cls, stored: np.ndarray) -> "Problems":
        return cls({int(row): tuple(found) for row, found in from_array(stored).items()})


class ShardIndex:
    def __init__(self, file: Path) -> None:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            self.summary = _summary_in(arrays)
            self._keys, self.splits, self._fields = from_array(arrays["names"])
            self._first_member = arrays["first_member"]  # [samples + 1]
            self._members = arrays["members"]  # [members, 5], in the order of `Member`
            self.identities = arrays["identities"]  # [samples]
            self.problems = Problems.of(arrays["problems"])

    def __getitem__(self, row: int) -> tuple[str, dict[str, Member]]:
        rows = slice(*self._first_member[row : row + 2].tolist())
        members = map(Member._make, self._members[rows].tolist())
        return self._keys[row], dict(zip(self._fields[rows], members, strict=True))


def index_job(reader: ShardReader) -> Job:
    """If images that a table names have changed, their index goes beside the first one, which a
    running job may still need."""
    file = cache_file(_FOLDER, identity := reader.identity())
    with (
        suppress(Exception),  # `summarize` builds a missing or damaged one again
        file.open("rb") as stream,
        np.load(stream, allow_pickle=False) as arrays,
    ):
        if "watched" in arrays:
            paths, then = from_array(arrays["watched"])
            if (now := _stamp(paths)) != then:
                file = cache_file(_FOLDER, f"{identity}\n{now}")
    return Job(file, partial(_index, reader, file))


def summarize(job: Job) -> Summary:
    def read() -> Summary:
        with job.file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            return _summary_in(arrays)

    return read_or_build(read, job.write)


def write_index(file: Path, scan: Scan) -> None:
    rows, problems = scan.rows, Problems()
    for number, row in enumerate(rows):
        if row.problem:
            problems.add(number, row.problem, row.is_filtered)
    splits = {row.split: row.key for row in rows if row.split}
    content = scan.cache.content if scan.cache else _content(rows)
    summary = Summary(len(rows), scan.digest, content, scan.damage, scan.note, scan.cache, splits)
    names = (
        [row.key for row in rows],
        [row.split for row in rows],
        [field for row in rows for field in row.members],
    )
    arrays: dict[str, Any] = {
        "summary": to_array(summary),
        "names": to_array(names),
        "first_member": np.cumsum([0, *(len(row.members) for row in rows)]),
        "members": np.array([each for row in rows for each in row.members.values()], np.int64),
        "identities": np.array([row.identity for row in rows]),
        "problems": to_array(problems),
    }
    if scan.watched:
        arrays["watched"] = to_array([scan.watched, _stamp(scan.watched)])
    with replacing(file) as scratch:
        np.savez_compressed(scratch, **arrays)


def to_array(value: Any) -> np.ndarray:
    """As JSON. An array of strings would give each the room of the longest."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def from_array(stored: np.ndarray) -> Any:
    return json.loads(stored.tobytes())


def _index(reader: ShardReader, file: Path) -> None:
    write_index(file, reader.scan())


def _summary_in(arrays: Any) -> Summary:
    summary = Summary(*from_array(arrays["summary"]))
    return summary._replace(cache=summary.cache and Header(*summary.cache))


def _content(rows: Sequence[IndexRow]) -> str:
    """Checkpoints and caches hold it, so it must never change."""
    marks = ([(m.num_bytes, m.checksum) for m in row.members.values()] or [(0, 0)] for row in rows)
    return hashlib.sha256(np.array([*itertools.chain(*marks)], "<i8").tobytes()).hexdigest()


def _stamp(paths: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 (twice as fast)
            digest.update(f"{status.st_size} {status.st_mtime_ns}\n".encode())
        except OSError:
            digest.update(b"\n")
    return digest.hexdigest()


class Measurer(Protocol):
    @property
    def picture_columns(self) -> tuple[str, ...]: ...

    def measure_key(self) -> str | None: ...

    def measure(self, sample: Sample) -> Sequence[int]: ...


class Measures:
    def __init__(self, file: Path) -> None:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            self._first_value = arrays["first_value"]  # [samples + 1]
            self._values = arrays["values"]
            self.problems = Problems.of(arrays["problems"])

    def __getitem__(self, row: int) -> tuple[int, ...]:
        return tuple(self._values[slice(*self._first_value[row : row + 2].tolist())].tolist())


def measure_all(visits: Iterable[Visit], measurer: Measurer, file: Path) -> None:
    measures: list[Sequence[int]] = []
    problems = Problems()
    for visit in visits:
        try:
            texts = [field for field in visit.members if not is_image(field)]
            measures.append(() if visit.problem else measurer.measure(visit.read(texts)))
        except SkipSample as reason:
            measures.append(())
            problems.add(visit.row, str(reason), isinstance(reason, FilteredOut))
    write_measures(file, measures, problems)


def write_measures(file: Path, measures: Sequence[Sequence[int]], problems: Problems) -> None:
    with replacing(file) as scratch:
        np.savez_compressed(
            scratch,
            first_value=np.cumsum([0, *map(len, measures)]),
            values=np.array(list(itertools.chain(*measures)), np.int64),
            problems=to_array(problems),
        )
