"""Which samples make each step. Every rank works this out alike, from the indexes alone."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ds_train.data.columnar import VisitColumns
from ds_train.data.dataset import IndexedSource, ShuffledStream, Window
from ds_train.data.mixing import turns_from
from ds_train.data.samples import Cost, Skipped, Visit
from ds_train.errors import SkipSample, UserError
from ds_train.recipe.schema import Recipe

Cursors = tuple[int, ...]  # samples drawn so far from each source: all that a resume needs
MAX_MANDATORY_SKIPS = 1000
# Of the visits that are costed together. Fewer are quicker one by one.
_FEWEST_TOGETHER, _MOST_TOGETHER = 32, 2048
_CostsTogether = Callable[[VisitColumns], Sequence[Cost | None]]
_Taken = Visit | tuple[Window, int]  # or the turn that gives it


class _Visits(Sequence[Visit]):
    """Looks a visit up only when it is wanted, as a rank reads few of its step's samples."""

    def __init__(self, taken: list[_Taken]) -> None:
        self._taken = taken

    def __len__(self) -> int:
        return len(self._taken)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(found := self._taken[place], list):
            return _Visits(found)
        return found if isinstance(found, Visit) else found[0].visit(found[1])


@dataclass(frozen=True)
class StepPlan:
    taken: list[_Taken]
    costs: list[Cost]
    skipped: list[Skipped]
    cursors: Cursors
    """After this step."""
    mandatory_draws: int = 0
    """How many of those have opened steps. They take no weighted turn, and use up no epoch."""

    @property
    def visits(self) -> Sequence[Visit]:
        return _Visits(self.taken)

    def add(self, visit: Visit, cost_of: Callable[[Visit], Cost]) -> Cost | None:
        """Returns None if it is skipped."""
        try:
            if visit.problem:
                raise SkipSample(visit.problem)
            self.costs.append(cost_of(visit))
        except SkipSample as reason:
            self.skipped.append(Skipped.of(visit, reason))
            return None
        self.taken.append(visit)
        return self.costs[-1]


@dataclass(frozen=True)
class Survey:
    num_drawn: int
    buckets: Counter[tuple[str, str]]
    skipped: list[Skipped]
    longest: int
    """The most tokens of a sample."""
    heaviest: tuple[Visit, Cost] | None
    """The sample that takes the most work."""


class _CostedStream:
    """A source's visits, whose costs are worked out ahead where the family can."""

    def __init__(
        self,
        stream: ShuffledStream,
        source: IndexedSource,
        cost: Callable[[Visit], Cost],
        together: _CostsTogether | None,
    ) -> None:
        self._stream, self._cost, self._settings = stream, cost, source.shards[0].settings
        self._together = together if all(each.measures_file for each in source.shards) else None
        self._turns = range(0)
        self._costs: Sequence[Cost | None] = ()

    def add_to(self, plan: StepPlan, turn: int) -> Cost | None:
        if turn not in self._turns:
            self._look_ahead(turn)
        if not (cost := self._costs[turn - self._turns.start] if self._costs else None):
            return plan.add(self._window.visit(turn), self._cost)
        plan.taken.append((self._window, turn))
        plan.costs.append(cost)
        return cost

    def _look_ahead(self, turn: int) -> None:
        self._window = window = self._stream.window_at(turn)
        self._turns, self._costs = range(turn, window.turns.stop)[:_MOST_TOGETHER], ()
        if self._together and len(self._turns) >= _FEWEST_TOGETHER:
            self._costs = self._together(window.columns(self._turns, self._settings))


class Planner:
    def __init__(
        self,
        recipe: Recipe,
        sources: Sequence[IndexedSource],
        cost: Callable[[Visit], Cost],
        together: _CostsTogether | None = None,
    ) -> None:
        self._train = recipe.train
        self._weights = [source.weight for source in sources]
        self._mandatory = [
            n for n, each in enumerate(recipe.data.sources) for _ in range(each.mandatory)
        ]
        seed, window_shards = recipe.run.seed, recipe.data.shuffle_shards
        self._streams = [
            _CostedStream(
                ShuffledStream(source, number, seed, window_shards), source, cost, together
            )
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
        longest = max((cost.tokens for cost in plan.costs), default=0)
        at = max(range(len(plan.costs)), key=lambda n: plan.costs[n].work, default=None)
        heaviest = None if at is None else (plan.visits[at], plan.costs[at])
        return Survey(sum(plan.cursors), buckets, plan.skipped, longest, heaviest)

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
            while len(plan.costs) == count:
                self._streams[source].add_to(plan, drawn[source])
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
        tokens, num_opening = sum(cost.tokens for cost in plan.costs), len(plan.costs)
        for count, source in enumerate(turns_from(self._weights, first_turn)):
            if count >= max_draws:
                break
            if max_draws == math.inf and len(plan.skipped) >= self.epoch_size:
                break  # a step of tokens would never fill
            if cost := self._streams[source].add_to(plan, drawn[source]):
                tokens += cost.tokens
                # One is always taken, or a long sample could hold up its source for ever.
                if tokens > max_tokens and len(plan.costs) > num_opening + 1:
                    del plan.taken[-1], plan.costs[-1]  # it leads the next step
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
