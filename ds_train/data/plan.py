"""Which samples make each step. Every rank works this out alike, from the indexes alone."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ds_train.data.dataset import IndexedSource, ShuffledStream
from ds_train.data.mixing import whose_turn
from ds_train.data.samples import Cost, Skipped, Visit
from ds_train.errors import SkipSample, UserError
from ds_train.recipe.schema import Recipe

Cursors = tuple[int, ...]  # samples drawn so far from each source: all that a resume needs
MAX_MANDATORY_SKIPS = 1000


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
        self._mandatory = [n for n, source in enumerate(recipe.data.sources) if source.mandatory]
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
        while not self._ends(cursors):
            plan = self._take(
                cursors,
                self._warmed_up(self._train.batch_size, step),
                self._warmed_up(self._train.batch_tokens, step),
                step,
            )
            cursors, step = plan.cursors, step + 1
            yield plan

    def last_step(self, step: int, cursors: Cursors) -> int:
        """The number of the run's last step, given that `step` steps have led to `cursors`."""
        if self._train.steps is not None:
            return self._train.steps
        if (batch_size := self._train.batch_size) is None or self._mandatory:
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

    def _take(
        self, cursors: Cursors, max_draws: float, max_tokens: float, step: int | None = None
    ) -> StepPlan:
        """A `step` opens with its mandatory samples, which take no turn from the weighted ones."""
        drawn, plan = list(cursors), StepPlan([], [], [], ())
        mandatory = [] if step is None else self._mandatory
        first_turn = max(sum(cursors) - (step or 0) * len(mandatory), 0)
        for source in mandatory:
            self._take_mandatory(source, drawn, plan)
        tokens = sum(cost.tokens for cost in plan.costs)
        is_unbounded = max_draws == self._max_draws == math.inf
        for count in itertools.count():
            if len(mandatory) + count >= max_draws or (step is not None and self._ends(drawn)):
                break
            if is_unbounded and len(plan.skipped) >= self.epoch_size:
                break  # a step of tokens would never fill
            source = whose_turn(self._weights, first_turn + count)
            visit = self._streams[source][drawn[source]]
            try:
                cost = _cost_of(visit, self._cost)
            except SkipSample as reason:
                plan.skipped.append(Skipped.of(visit, reason))
            else:
                tokens += cost.tokens
                # One is always taken, or a long sample could hold up its source for ever.
                if len(plan.visits) > len(mandatory) and tokens > max_tokens:
                    break  # it opens the next step
                plan.visits.append(visit)
                plan.costs.append(cost)
            drawn[source] += 1
        return replace(plan, cursors=tuple(drawn))

    def _take_mandatory(self, source: int, drawn: list[int], plan: StepPlan) -> None:
        for _ in range(MAX_MANDATORY_SKIPS):
            visit = self._streams[source][drawn[source]]
            drawn[source] += 1
            try:
                plan.costs.append(_cost_of(visit, self._cost))
                plan.visits.append(visit)
                return
            except SkipSample as reason:
                plan.skipped.append(Skipped.of(visit, reason))
        skip = plan.skipped[-1]
        raise UserError(
            f"data.sources: {MAX_MANDATORY_SKIPS:,} samples in a row of a mandatory source are "
            f"skipped, such as {skip.key} in {skip.shard}: {skip.reason}."
        )

    def _ends(self, cursors: Sequence[int]) -> bool:
        return sum(cursors) >= self._max_draws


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
