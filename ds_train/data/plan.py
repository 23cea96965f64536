"""Which samples make each step. Every rank works this out alike, from the indexes alone."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ds_train.data.dataset import IndexedSource, ShuffledStream
from ds_train.data.mixing import whose_turn
from ds_train.data.samples import Cost, Skipped, Visit
from ds_train.errors import SkipSample
from ds_train.recipe.schema import Recipe

Cursors = tuple[int, ...]  # samples drawn so far from each source: all that a resume needs


@dataclass(frozen=True)
class StepPlan:
    visits: list[Visit]
    costs: list[Cost]
    skipped: list[Skipped]
    cursors: Cursors
    """After this step."""


@dataclass(frozen=True)
class Survey:
    num_drawn: int
    buckets: Counter[tuple[str, str]]
    skipped: list[Skipped]


class Planner:
    def __init__(
        self, recipe: Recipe, sources: Sequence[IndexedSource], cost: Callable[[Visit], Cost]
    ) -> None:
        self._train = recipe.train
        self._cost = cost
        self._weights = [source.weight for source in sources]
        self._streams = [
            ShuffledStream(source, number, recipe.run.seed, recipe.data.shuffle_shards)
            for number, source in enumerate(sources)
        ]
        self.epoch_size = sum(source.num_samples for source in sources)
        self.start: Cursors = (0,) * len(sources)
        epochs = recipe.train.epochs
        self._max_draws = max(round(epochs * self.epoch_size), 1) if epochs else math.inf

    def steps(self, cursors: Cursors, step: int = 0) -> Iterator[StepPlan]:
        """What follows the `step` steps that led to `cursors`.

        Endless, unless the run is measured in epochs: then the last step takes what is left.
        """
        while sum(cursors) < self._max_draws:
            plan = self._take(
                cursors,
                min(self._warmed_up(self._train.batch_size, step), self._max_draws - sum(cursors)),
                self._warmed_up(self._train.batch_tokens, step),
            )
            cursors, step = plan.cursors, step + 1
            yield plan

    def last_step(self, step: int, cursors: Cursors) -> int:
        """The number of the run's last step, given that `step` steps have led to `cursors`."""
        if self._train.steps is not None:
            return self._train.steps
        if (batch_size := self._train.batch_size) is None:
            return step + sum(1 for _ in self.steps(cursors, step))
        left = self._max_draws - sum(cursors)
        while left > 0 and step < self._train.batch_warmup_steps:
            left, step = left - self._warmed_up(batch_size, step), step + 1
        return step + math.ceil(max(left, 0) / batch_size)

    def survey(self, max_samples: int) -> Survey:
        """Where the first epoch's samples go, or the first `max_samples` of them."""
        plan = self._take(self.start, min(self.epoch_size, max_samples), math.inf)
        buckets = Counter((cost.group, cost.bucket) for cost in plan.costs)
        return Survey(sum(plan.cursors), buckets, plan.skipped)

    def _warmed_up(self, full: int | None, step: int) -> float:
        first, length = self._train.batch_warmup_start, self._train.batch_warmup_steps
        if full is None:
            return math.inf
        return first + (full - first) * step // length if step < length else full

    def _take(self, cursors: Cursors, max_draws: float, max_tokens: float) -> StepPlan:
        drawn, first_turn = list(cursors), sum(cursors)
        visits: list[Visit] = []
        costs: list[Cost] = []
        skipped: list[Skipped] = []
        tokens = 0
        while (count := len(visits) + len(skipped)) < max_draws:
            if max_draws == math.inf and len(skipped) >= self.epoch_size:
                break  # a step of tokens would never fill
            source = whose_turn(self._weights, first_turn + count)
            visit = self._streams[source][drawn[source]]
            try:
                cost = _cost_of(visit, self._cost)
            except SkipSample as reason:
                skipped.append(Skipped.of(visit, reason))
            else:
                tokens += cost.tokens
                if visits and tokens > max_tokens:
                    break  # it opens the next step
                visits.append(visit)
                costs.append(cost)
            drawn[source] += 1
        return StepPlan(visits, costs, skipped, tuple(drawn))


def plan_in_order(
    visits: Iterator[Visit], cost: Callable[[Visit], Cost], per_step: int
) -> Iterator[StepPlan]:
    """Takes each visit once, as validation does."""
    while taken := list(itertools.islice(visits, per_step)):
        plan = StepPlan([], [], [], ())
        for visit in taken:
            try:
                plan.costs.append(_cost_of(visit, cost))
                plan.visits.append(visit)
            except SkipSample as reason:
                plan.skipped.append(Skipped.of(visit, reason))
        yield plan


def _cost_of(visit: Visit, cost: Callable[[Visit], Cost]) -> Cost:
    if visit.problem:
        raise SkipSample(visit.problem)
    return cost(visit)
