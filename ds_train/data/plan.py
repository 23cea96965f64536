"""Which samples make each step. Every rank works this out alike, from the indexes alone."""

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

    def steps(self, cursors: Cursors) -> Iterator[StepPlan]:
        """Endless, unless the run is measured in epochs: then the last step takes what is left."""
        while sum(cursors) < self._max_draws:
            plan = self._take(
                cursors,
                min(self._train.batch_size or math.inf, self._max_draws - sum(cursors)),
                self._train.batch_tokens or math.inf,
            )
            cursors = plan.cursors
            yield plan

    def last_step(self, step: int, cursors: Cursors) -> int:
        """The number of the run's last step, given that `step` steps have led to `cursors`."""
        if self._train.steps is not None:
            return self._train.steps
        if self._train.batch_size is not None:
            return step + math.ceil(max(self._max_draws - sum(cursors), 0) / self._train.batch_size)
        return step + sum(1 for _ in self.steps(cursors))

    def survey(self, max_samples: int) -> Survey:
        """Where the first epoch's samples go, or the first `max_samples` of them."""
        plan = self._take(self.start, min(self.epoch_size, max_samples), math.inf)
        buckets = Counter((cost.group, cost.bucket) for cost in plan.costs)
        return Survey(sum(plan.cursors), buckets, plan.skipped)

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
                cost = self._cost(visit)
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
