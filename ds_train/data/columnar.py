"""Many visits as arrays, for a family that can cost them together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ds_train.data.generators import Generators


class Ragged(NamedTuple):
    """Row i is `values[starts[i] : stops[i]]`."""

    values: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of_rows(cls, values: np.ndarray, firsts: np.ndarray, rows: np.ndarray) -> "Ragged":
        """Copies some of the rows that begin at `firsts`, which ends with the last one's end."""
        lengths = firsts[rows + 1] - firsts[rows]
        stops = lengths.cumsum()
        places = np.arange(stops[-1]) + (firsts[rows + 1] - stops).repeat(lengths)
        return cls(values[places], stops - lengths, stops)

    @classmethod
    def joined(cls, parts: Sequence["Ragged"], order: np.ndarray) -> "Ragged":
        """Of parts from `of_rows`. Its row i is number `order[i]` of all theirs."""
        lengths = np.concatenate([part.stops - part.starts for part in parts])
        stops = lengths.cumsum()
        values = np.concatenate([part.values for part in parts])
        return cls(values, (stops - lengths)[order], stops[order])


class VisitColumns(NamedTuple):
    """Visits of one source."""

    measures: Ragged
    """None for a visit that has a problem."""
    sizes: Ragged
    """The width and the height of each member."""
    generators: Generators
    """With the draws of each `Visit.rng()`."""
    settings: Any
