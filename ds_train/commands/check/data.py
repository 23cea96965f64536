"""A run's data, from its indexes and a limited number of its samples."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rich.console import Console
from rich.progress import track
from torch.utils.data import DataLoader

from ds_train.data.planner import Planner
from ds_train.data.samples import Skipped, Visit
from ds_train.data.sources.caching import Builders
from ds_train.distributed.layout.workload import Planned, Workload, first_steps
from ds_train.errors import SkipSample, UserError
from ds_train.family import Family
from ds_train.processes import end_with_parent, usable_cores
from ds_train.trainer.data import SURVEYED_SAMPLES, encoder_use, open_data
from ds_train.trainer.summary import describe_remarks

_SAMPLES_PER_WORKER = 100  # fewer are not worth a process


@dataclass(frozen=True)
class Steps:
    count: int
    is_exact: bool


class Data:
    def __init__(self, family: Family[Any]) -> None:
        self.family, recipe = family, family.recipe
        builders = Builders(usable_cores())
        is_resuming = any(recipe.run.path.glob("checkpoints/step-*"))
        self.sources, self.validation = open_data(family, builders, is_resuming)
        self.planner = Planner(recipe, self.sources, family.cost)
        self.survey = self.planner.survey(SURVEYED_SAMPLES)
        self.remarks = list(describe_remarks(family, self.survey.first))
        self.plans = list(first_steps(self.planner, recipe.train)) if self.survey.buckets else []
        """The first steps, each with the batch that follows any warm-up."""

    def steps_per_epoch(self) -> Steps:
        train, size = self.family.recipe.train, self.planner.epoch_size
        last = self.plans[-1]
        if train.batch_size and not last.mandatory_draws:
            return Steps(math.ceil(size / train.batch_size), not train.batch_warmup_steps)
        drawn = max(sum(last.cursors) - last.mandatory_draws, 1)
        return Steps(math.ceil(size * len(self.plans) / drawn), False)

    def length(self) -> Steps:
        train, planner = self.family.recipe.train, self.planner
        is_even = train.batch_size and not self.plans[-1].mandatory_draws
        if not train.epochs or is_even or train.epochs * planner.epoch_size <= SURVEYED_SAMPLES:
            return Steps(planner.last_step(0, planner.start), True)
        at_full_size = train.epochs * self.steps_per_epoch().count
        return Steps(math.ceil(at_full_size + train.batch_warmup_steps / 2), False)

    @cached_property
    def workload(self) -> Workload:
        recipe = self.family.recipe
        use = encoder_use(recipe, [*self.sources, *self.validation])
        return Workload(self.planner, self.survey, recipe.train, self.length().count, use)

    def in_order(self) -> Iterator[Planned]:
        """The first epoch's samples, as training takes them."""
        if not self.plans:
            return
        for step, plan in enumerate(self.planner.steps(self.planner.start), start=1):
            yield from map(Planned, itertools.repeat(step), plan.visits, plan.costs)
            if sum(plan.cursors) - plan.mandatory_draws >= min(
                self.planner.epoch_size, self.planner.preview_size
            ):
                return

    def read_in_full(self, limit: int) -> tuple[int, list[Skipped]]:
        """How many samples were read, and those that could not be used."""
        first = itertools.islice(self.in_order(), limit)
        visits = list({(v.source, v.shard, v.key): v for _, v, _ in first}.values())
        return len(visits), _unusable(self.family, visits)


def _unusable(family: Family[Any], visits: Sequence[Visit]) -> list[Skipped]:
    def problem(number: Any) -> Skipped | UserError | None:
        try:
            family.encode(visits[number].read())
        except SkipSample as reason:
            return Skipped.of(visits[number], reason)
        except UserError as error:
            return error  # if raised here, the DataLoader would put a traceback in its message
        return None

    workers = min(family.recipe.data.workers, usable_cores(), len(visits) // _SAMPLES_PER_WORKER)
    numbers: Any = range(len(visits))
    loader = DataLoader(
        numbers, None, collate_fn=problem, num_workers=workers, worker_init_fn=end_with_parent
    )
    results, skipped = iter(loader), []  # the workers fork before the bar starts its thread
    bar = {"console": Console(stderr=True), "transient": True, "disable": not sys.stderr.isatty()}
    for result in track(results, "Reading samples", len(visits), **bar):  # type: ignore[arg-type]
        if isinstance(result, UserError):
            raise result
        if result:
            skipped.append(result)
    return skipped
