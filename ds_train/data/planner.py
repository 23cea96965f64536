"""Which samples make each step. Every rank works this out alike, from the indexes alone."""

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ds_train.data.dataset import IndexedSource
from ds_train.data.samples import Cost, Skipped, Visit
from ds_train.data.shuffle import ShuffledStream
from ds_train.data.sources.caching import file_identity
from ds_train.errors import SkipSample, SourceError
from ds_train.files import cache_file, replacing
from ds_train.recipe.schema import Recipe

Cursors = tuple[int, ...]  # samples drawn so far from each source: all that a resume needs
MAX_MANDATORY_SKIPS = _FIRST_KEPT = 1000
# The rest of a recipe may decide what a sample costs.
_NOT_OF_THE_PLAN: dict[str, Any] = {
    **dict.fromkeys(("deepspeed", "optimizer", "schedule", "ema", "checkpoint", "log"), True),
    **dict.fromkeys(("sample", "validation", "evaluation", "export", "profile"), True),
    "run": {"dir", "max_minutes"},
    "data": {"workers"},
    "train": {"micro_batch_tokens", "activation_checkpointing", "compile"},
}
Place = tuple[int, ...]  # in the data, between two steps


@dataclass(frozen=True)
class StepPlan:
    visits: list[Visit]
    costs: list[Cost]
    skipped: list[Skipped]
    cursors: Cursors
    """After this step."""
    mandatory_draws: int = 0
    """How many of those have opened steps. They take no weighted turn, and use up no epoch."""

    def add(self, visit: Visit, cost_of: Callable[[Visit], Cost]) -> list[Cost]:
        """Returns that of each of its pieces, or none if it is skipped."""
        try:
            if visit.problem:
                raise SkipSample(visit.problem)
            costs = [*map(cost_of, pieces := visit.pieces())]
        except SkipSample as reason:
            self.skipped.append(Skipped.of(visit, reason))
            return []
        self.visits.extend(pieces)
        self.costs.extend(costs)
        return costs


@dataclass(frozen=True)
class Survey:
    num_drawn: int
    buckets: Counter[tuple[str, str]]
    skipped: list[Skipped]
    longest: int
    """The most tokens of a sample."""
    heaviest: tuple[Visit, Cost] | None
    """The sample that takes the most work."""
    first: list[Visit]
    """Some of the first usable samples."""


class Planner:
    def __init__(
        self, recipe: Recipe, sources: Sequence[IndexedSource], cost: Callable[[Visit], Cost]
    ) -> None:
        self._train, self._cost = recipe.train, cost
        self._counts = partial(StepCounts, recipe, sources, cost)
        self._weights = [source.weight for source in sources]
        self._mandatory = [
            n for n, each in enumerate(recipe.data.sources) for _ in range(each.mandatory)
        ]
        self._streams = [
            ShuffledStream(source, number, recipe.run.seed, recipe.data.shuffle_shards)
            for number, source in enumerate(sources)
        ]
        self.epoch_size = sum(source.epoch_size for source in sources)
        self.num_samples = sum(source.num_samples for source in sources)
        """Without their repeats."""
        self.start: Cursors = (0,) * len(sources)
        epochs = recipe.train.epochs
        self._max_draws = max(round(epochs * self.epoch_size), 1) if epochs else math.inf
        self.preview_size = min(
            (
                max(int(stream.first_window * sum(self._weights) / source.weight) - len(sources), 1)
                for stream, source in zip(self._streams, sources, strict=True)
                if source.is_streamed
            ),
            default=math.inf,
        )
        """How many of the first samples can be looked at without fetching more than they need."""

    def fetch_ahead(self) -> None:
        """From now on, a streamed source's next window arrives while this one trains."""
        for stream in self._streams:
            stream.fetches_ahead = True

    def steps(
        self, cursors: Cursors, step: int = 0, mandatory_draws: int = 0
    ) -> Iterator[StepPlan]:
        """What follows the `step` steps that led to `cursors`.

        Endless, unless the run is measured in epochs: then the last step takes what is left.
        """
        train = self._train
        while (left := self._max_draws - sum(cursors) + mandatory_draws) > 0:
            plan = self._take(
                self._opening(cursors, mandatory_draws, step),
                min(self._warmed_up(train.batch_size, step) - len(self._mandatory), left),
                self._warmed_up(train.batch_tokens, step),
                step,
            )
            cursors, mandatory_draws, step = plan.cursors, plan.mandatory_draws, step + 1
            yield plan

    def last_step(self, step: int, cursors: Cursors, mandatory_draws: int = 0) -> int:
        """The number of the run's last step, given that `step` steps have led to `cursors`."""
        if self._train.steps is not None:
            return self._train.steps
        if (batch_size := self._train.batch_size) is None or self._mandatory:
            later = (
                (*p.cursors, p.mandatory_draws) for p in self.steps(cursors, step, mandatory_draws)
            )
            return self._counts().last_step(step, (*cursors, mandatory_draws), later)
        left = self._max_draws - sum(cursors) + mandatory_draws
        while left > 0 and step < self._train.batch_warmup_steps:
            left, step = left - self._warmed_up(batch_size, step), step + 1
        return step + math.ceil(max(left, 0) / batch_size)

    def has_steps_left(self, cursors: Cursors, step: int, mandatory_draws: int) -> bool:
        if self._train.steps is not None:
            return step < self._train.steps
        return sum(cursors) - mandatory_draws < self._max_draws

    def survey(self, max_samples: int) -> Survey:
        """Where the first epoch's samples go, or the first `max_samples` of them."""
        count = min(self.epoch_size, max_samples, self.preview_size)
        plan = self._take(StepPlan([], [], [], self.start), count, math.inf)
        buckets = Counter((cost.group, cost.bucket) for cost in plan.costs)
        longest = max((cost.tokens for cost in plan.costs), default=0)
        at = max(range(len(plan.costs)), key=lambda n: plan.costs[n].work, default=None)
        heaviest = None if at is None else (plan.visits[at], plan.costs[at])
        first = plan.visits[:_FIRST_KEPT]
        return Survey(sum(plan.cursors), buckets, plan.skipped, longest, heaviest, first)

    def _warmed_up(self, full: int | None, step: int) -> float:
        first, length = self._train.batch_warmup_start, self._train.batch_warmup_steps
        if full is None:
            return math.inf
        return first + (full - first) * step // length if step < length else full

    def _opening(self, cursors: Cursors, mandatory_draws: int, step: int) -> StepPlan:
        """The next usable samples of each mandatory source."""
        drawn, plan = list(cursors), StepPlan([], [], [], ())
        for source in self._mandatory:
            first, count = drawn[source], len(plan.costs)
            while len(plan.costs) == count:
                plan.add(self._streams[source].visit(drawn[source], step), self._cost)
                drawn[source] += 1
                if drawn[source] - first > MAX_MANDATORY_SKIPS:
                    raise SourceError(
                        f"{MAX_MANDATORY_SKIPS:,} samples in a row of a mandatory "
                        f"source are skipped, such as {plan.skipped[-1]}."
                    )
        mandatory_draws += sum(drawn) - sum(cursors)
        return replace(plan, cursors=tuple(drawn), mandatory_draws=mandatory_draws)

    def _take(self, plan: StepPlan, max_draws: float, max_tokens: float, step: int = 0) -> StepPlan:
        """Adds the weighted samples to a step's opening."""
        drawn, first_turn = list(plan.cursors), sum(plan.cursors) - plan.mandatory_draws
        tokens, num_opening = sum(cost.tokens for cost in plan.costs), len(plan.costs)
        for count, source in enumerate(turns_from(self._weights, first_turn)):
            if count >= max_draws:
                break
            if max_draws == math.inf and len(plan.skipped) >= self.epoch_size:
                break  # a step of tokens would never fill
            if costs := plan.add(self._streams[source].visit(drawn[source], step), self._cost):
                tokens += sum(cost.tokens for cost in costs)
                # One is always taken, or a long sample could hold up its source for ever.
                if tokens > max_tokens and (first := len(plan.costs) - len(costs)) > num_opening:
                    del plan.visits[first:], plan.costs[first:]  # it leads the next step
                    break
            drawn[source] += 1
        return replace(plan, cursors=tuple(drawn))


def plan_in_order(
    visits: Iterator[Visit], cost: Callable[[Visit], Cost], per_step: int
) -> Iterator[StepPlan]:
    """Takes each visit once, as validation does."""
    while taken := list(itertools.islice(visits, per_step)):
        plan = StepPlan([], [], [], ())
        for visit in taken:
            plan.add(visit, cost)
        yield plan


def whose_turn(weights: Sequence[float], turn: int) -> int:
    """Which of several weighted options takes turn number `turn`.

    Option i has its turns at the times (k + 1/2) / weight_i, so every stretch of turns, such as a
    batch, holds each option's share as nearly as whole numbers allow.
    """
    return 0 if len(weights) == 1 else next(turns_from(weights, turn))


def turns_from(weights: Sequence[float], turn: int) -> Iterator[int]:
    """`whose_turn` for this turn and each one after it."""
    # Jump to a time just before this turn, then walk the few turns that remain.
    time = max(turn - len(weights), 0) / sum(weights)
    taken = [int(time * weight + 0.5) for weight in weights]
    due = [(count + 0.5) / weight for count, weight in zip(taken, weights, strict=True)]
    for current in itertools.count(sum(taken)):
        option = due.index(min(due))
        if current >= turn:
            yield option
        taken[option] += 1
        due[option] = (taken[option] + 0.5) / weights[option]


class StepCounts:
    """The length of a run whose steps take varying numbers of samples. It is counted only once.

    It keeps the place after each step, so that a resumed run finds itself among them.
    """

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
