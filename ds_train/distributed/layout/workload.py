"""What a run will ask of each device, judged by its first steps. A resumed run judges alike."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from ds_train.data.binpack import bin_pack
from ds_train.data.planner import Planner, StepPlan, Survey
from ds_train.data.samples import Cost, Visit
from ds_train.family import EncoderUse
from ds_train.recipe.train_schema import TrainSection

PACKED_STEPS, PACKED_SAMPLES = 100, 10_000


class Planned(NamedTuple):
    step: int
    visit: Visit
    cost: Cost


@dataclass(frozen=True)
class Packing:
    micro_batches: float
    """Per GPU and step."""
    fill: float
    """The mean share of the limit of tokens that they hold."""
    empty: float
    """The share of them that hold nothing."""
    largest: list[Planned]
    idle_gpus: float
    """Those without a sample in a step."""
    work: float
    """Of a step."""
    critical_work: float
    """Of it, that of the busiest GPU in each gradient accumulation step, for which all wait."""


@dataclass(frozen=True)
class Workload:
    planner: Planner
    survey: Survey
    train: TrainSection
    num_steps: int
    encoder_use: EncoderUse

    @cached_property
    def plans(self) -> list[StepPlan]:
        """The first steps, each with the batch that follows any warm-up."""
        return list(first_steps(self.planner, self.train))

    @property
    def epochs(self) -> float:
        return self.num_steps * fmean(len(p.costs) for p in self.plans) / self.planner.num_samples

    @property
    def tokens_per_step(self) -> float:
        return fmean(sum(cost.tokens for cost in plan.costs) for plan in self.plans)

    def whole_share(self, gpus: int) -> int:
        """A limit of tokens under which a GPU takes its share of a step in one micro-batch."""
        if batch_tokens := self.train.batch_tokens:
            spare = self.survey.longest if gpus > 1 else 0  # shares are not quite even
            return max(math.ceil(batch_tokens / gpus) + spare, self.survey.longest)
        totals = (sum(cost.tokens for cost in plan.costs) for plan in self.plans)
        seen = math.ceil(max(totals) / gpus) + self.survey.longest
        return min(seen, math.ceil((self.train.batch_size or 1) / gpus) * self.survey.longest)

    def packing(self, limit: int, gpus: int) -> Packing:
        if (limit, gpus) not in self._packings:
            self._packings[limit, gpus] = self._packed(limit, gpus)
        return self._packings[limit, gpus]

    @cached_property
    def _packings(self) -> dict[tuple[int, int], Packing]:
        return {}

    def _packed(self, limit: int, gpus: int) -> Packing:
        batches, idle, critical = list[list[Planned]](), 0, 0.0
        for step, plan in enumerate(self.plans, start=1):
            ranks = [
                [[Planned(step, plan.visits[n], plan.costs[n]) for n in batch] for batch in rank]
                for rank in bin_pack(plan.costs, gpus, limit, self.train.micro_batch_tiles)
            ]
            batches += itertools.chain(*ranks)
            idle += sum(not any(rank) for rank in ranks)
            critical += sum(max(map(work_of, at_once)) for at_once in zip(*ranks, strict=True))
        tokens = list(map(tokens_of, batches))
        return Packing(
            micro_batches=len(batches) / gpus / len(self.plans),
            fill=sum(min(count, limit) for count in tokens) / limit / len(batches),
            empty=batches.count([]) / len(batches),
            largest=max(batches, key=work_of),
            idle_gpus=idle / len(self.plans),
            work=sum(map(work_of, batches)) / len(self.plans),
            critical_work=critical / len(self.plans),
        )

    def costliest(self, limit: int) -> list[Planned]:
        """The worst micro-batch that a later step could bring under that limit of tokens: the
        heaviest sample, filled up with those that take the most work for each token."""
        assert self.survey.heaviest
        batch = [first := Planned(0, *self.survey.heaviest)]
        tokens, tiles = first.cost.tokens, first.cost.tiles
        most_tiles = self.train.micro_batch_tiles or math.inf
        for step, place, cost in self._densest_first:
            if tokens + cost.tokens <= limit and tiles + cost.tiles <= most_tiles:
                batch.append(Planned(step + 1, self.plans[step].visits[place], cost))
                tokens, tiles = tokens + cost.tokens, tiles + cost.tiles
        return batch

    @cached_property
    def _densest_first(self) -> list[tuple[int, int, Cost]]:
        samples = [
            (n, *each) for n, plan in enumerate(self.plans) for each in enumerate(plan.costs)
        ]
        return sorted(samples, key=lambda each: -each[2].work / max(each[2].tokens, 1))


def tokens_of(samples: Iterable[Planned]) -> int:
    return sum(each.cost.tokens for each in samples)


def work_of(samples: Iterable[Planned]) -> float:
    return sum(each.cost.work for each in samples)


def first_steps(planner: Planner, train: TrainSection) -> Iterator[StepPlan]:
    steps = planner.steps(planner.start, train.batch_warmup_steps)
    for plan in itertools.islice(steps, min(train.steps or PACKED_STEPS, PACKED_STEPS)):
        yield plan
        drawn = sum(plan.cursors)
        if drawn >= PACKED_SAMPLES or drawn + 2 * len(plan.costs) > planner.preview_size:
            return
