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
    mandatory_draws: int = 0
    """How many of those have opened steps. They take no weighted turn, and use up no epoch."""

    def add(self, visit: Visit, cost_of: Callable[[Visit], Cost]) -> Cost | None:
        """Returns None if it is skipped."""
        try:
            if visit.problem:
                raise SkipSample(visit.problem)
            self.costs.append(cost_of(visit))
        except SkipSample as reason:
            self.skipped.append(Skipped.of(visit, reason))
            return None
        self.visits.append(visit)
        return self.costs[-1]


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
        self._mandatory = [
            n for n, each in enumerate(recipe.data.sources) for _ in range(each.mandatory)
        ]
        self._streams = [
            ShuffledStream(source, number, recipe.run.seed, recipe.data.shuffle_shards)
            for number, source in enumerate(sources)
        ]
        self.epoch_size = sum(source.num_samples for source in sources)
        self.start: Cursors = (0,) * len(sources)
        epochs = recipe.train.epochs
        self._max_draws = max(round(epochs * self.epoch_size), 1) if epochs else math.inf

    def steps(
        self, cursors: Cursors, step: int = 0, mandatory_draws: int = 0
    ) -> Iterator[StepPlan]:
        """What follows the `step` steps that led to `cursors`.

        Endless, unless the run is measured in epochs: then the last step takes what is left.
        """
        train = self._train
        while (left := self._max_draws - sum(cursors) + mandatory_draws) > 0:
            plan = self._take(
                self._opening(cursors, mandatory_draws),
                min(self._warmed_up(train.batch_size, step) - len(self._mandatory), left),
                self._warmed_up(train.batch_tokens, step),
            )
            cursors, mandatory_draws, step = plan.cursors, plan.mandatory_draws, step + 1
            yield plan

    def last_step(self, step: int, cursors: Cursors, mandatory_draws: int = 0) -> int:
        """The number of the run's last step, given that `step` steps have led to `cursors`."""
        if self._train.steps is not None:
            return self._train.steps
        if (batch_size := self._train.batch_size) is None or self._mandatory:
            return step + sum(1 for _ in self.steps(cursors, step, mandatory_draws))
        left = self._max_draws - sum(cursors) + mandatory_draws
        while left > 0 and step < self._train.batch_warmup_steps:
            left, step = left - self._warmed_up(batch_size, step), step + 1
        return step + math.ceil(max(left, 0) / batch_size)

    def survey(self, max_samples: int) -> Survey:
        """Where the first epoch's samples go, or the first `max_samples` of them."""
        plan = self._take(
            StepPlan([], [], [], self.start), min(self.epoch_size, max_samples), math.inf
        )
        buckets = Counter((cost.group, cost.bucket) for cost in plan.costs)
        return Survey(sum(plan.cursors), buckets, plan.skipped)

    def _warmed_up(self, full: int | None, step: int) -> float:
        first, length = self._train.batch_warmup_start, self._train.batch_warmup_steps
        if full is None:
            return math.inf
        return first + (full - first) * step // length if step < length else full

    def _opening(self, cursors: Cursors, mandatory_draws: int) -> StepPlan:
        """The next usable samples of each mandatory source."""
        drawn, plan = list(cursors), StepPlan([], [], [], ())
        for count, source in enumerate(self._mandatory):
            first = drawn[source]
            while len(plan.visits) == count:
                plan.add(self._streams[source][drawn[source]], self._cost)
                drawn[source] += 1
                if drawn[source] - first > MAX_MANDATORY_SKIPS:
                    shard, key, reason = plan.skipped[-1]
                    raise UserError(
                        f"data.sources: {MAX_MANDATORY_SKIPS:,} samples in a row of a mandatory "
                        f"source are skipped, such as {key} in {shard}: {reason}."
                    )
        mandatory_draws += sum(drawn) - sum(cursors)
        return replace(plan, cursors=tuple(drawn), mandatory_draws=mandatory_draws)

    def _take(self, plan: StepPlan, max_draws: float, max_tokens: float) -> StepPlan:
        """Adds the weighted samples to a step's opening."""
        drawn, first_turn = list(plan.cursors), sum(plan.cursors) - plan.mandatory_draws
        tokens, num_opening = sum(cost.tokens for cost in plan.costs), len(plan.visits)
        for count in itertools.takewhile(lambda count: count < max_draws, itertools.count()):
            if max_draws == math.inf and len(plan.skipped) >= self.epoch_size:
                break  # a step of tokens would never fill
            source = whose_turn(self._weights, first_turn + count)
            if cost := plan.add(self._streams[source][drawn[source]], self._cost):
                tokens += cost.tokens
                # One is always taken, or a long sample could hold up its source for ever.
                if len(plan.visits) > num_opening + 1 and tokens > max_tokens:
                    del plan.visits[-1], plan.costs[-1]  # it leads the next step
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
