"""The length of a run whose steps take varying numbers of samples. It is counted only once."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ds_train.data.dataset import IndexedSource
from ds_train.data.sources.caching import file_identity
from ds_train.files import cache_file, replacing
from ds_train.recipe.schema import Recipe

# The rest of a recipe may decide what a sample costs.
_NOT_OF_THE_PLAN: dict[str, Any] = {
    **dict.fromkeys(("deepspeed", "optimizer", "schedule", "ema", "checkpoint", "log"), True),
    **dict.fromkeys(("sample", "validation", "evaluation", "export", "profile"), True),
    "run": {"dir", "max_minutes"},
    "data": {"workers"},
    "train": {"micro_batch_tokens", "activation_checkpointing", "compile"},
}
Place = tuple[int, ...]  # in the data, between two steps


class StepCounts:
    """Keeps the place after each step, so that a resumed run finds itself among them."""

    def __init__(
        self, recipe: Recipe, sources: Sequence[IndexedSource], cost: Callable[..., Any]
    ) -> None:
        parts = [recipe.model_dump_json(exclude=_NOT_OF_THE_PLAN)]
        parts += [(s.measures or s.index).file.name for source in sources for s in source.shards]
        parts += map(file_identity, _code_around(cost))
        self._file = cache_file("steps-v1", "\n".join(parts), ".npy")

    def last_step(self, step: int, place: Place, later: Iterable[Place]) -> int:
        """`later` are the places after the steps that remain, and may take hours to go through."""
        with suppress(OSError, ValueError, EOFError):
            known = np.load(self._file, mmap_mode="r")  # [steps, (step, *place)]
            at = step - int(known[0, 0])
            if 0 <= at < len(known) and tuple(known[at, 1:]) == place:
                return int(known[-1, 0])
        places = np.array([(number, *each) for number, each in enumerate([place, *later], step)])
        with replacing(self._file) as scratch:
            np.save(scratch, places)
        return int(places[-1, 0])


def _code_around(function: Callable[..., Any]) -> list[Path]:
    """Its folder's and its subpackages' files. That folder may also hold a user's data."""
    packages = [Path(inspect.getfile(function)).parent]
    for package in packages:
        packages += (marker.parent for marker in package.glob("*/__init__.py"))
    return sorted(file for package in packages for file in package.glob("*.py"))
