"""What a family needs to plan a sample beyond its index entry, such as its length in tokens."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from ds_train.data.index import Problems, to_array
from ds_train.data.records.images import is_image
from ds_train.data.samples import Sample, Visit
from ds_train.errors import FilteredOut, SkipSample
from ds_train.files import replacing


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
