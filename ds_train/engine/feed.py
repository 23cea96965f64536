"""A run's data, on one rank: the sources, what they hold out, and its share of each step."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ds_train.data.caching import Builders
from ds_train.data.dataset import open_held_out, open_sources
from ds_train.data.loader import Step, load_steps
from ds_train.data.plan import Planner
from ds_train.data.samples import Skipped
from ds_train.engine.checkpoint import Progress
from ds_train.engine.ranks import Ranks
from ds_train.engine.summary import describe_data, describe_held_out
from ds_train.errors import UserError
from ds_train.family import Family

SURVEYED_SAMPLES = 100_000


class Feed:
    def __init__(self, family: Family[Any], ranks: Ranks, say: Callable[[str], None]) -> None:
        self._family, self._ranks, self._say = family, ranks, say
        self._has_reported_skips = False
        builders = Builders(ranks.cores, ranks.rank / ranks.count, say)
        self.sources = open_sources(family.recipe.data, builders, family)
        self.held_out = open_held_out(family.recipe, self.sources, builders, family)
        self.planner = Planner(family.recipe, self.sources, family.cost)
        survey = self.planner.survey(SURVEYED_SAMPLES)
        if not survey.buckets:
            raise _nothing_usable(survey.skipped[0])
        for line in (*describe_data(self.sources, survey), *describe_held_out(self.held_out)):
            say(line)

    def steps(self, progress: Progress, last_step: int) -> Iterator[Step]:
        ranks, remaining = self._ranks, max(last_step - progress.step, 0)
        plans = islice(self.planner.steps(*progress.place), remaining)
        return load_steps(plans, self._family, ranks.rank, ranks.count, ranks.device.type == "cuda")

    def figures(self, progress: Progress) -> dict[str, float]:
        line = {
            "epoch": (sum(progress.cursors) - progress.mandatory_draws) / self.planner.epoch_size,
            "samples": progress.samples,
            "tokens": progress.tokens,
            "skipped": progress.skipped,
        }
        for source, (samples, tokens) in zip(self.sources, progress.by_source, strict=True):
            line[f"source/{source.name}/samples"] = samples
            line[f"source/{source.name}/tokens"] = tokens
        return line

    def report_skip(self, skip: Skipped, progress: Progress, last_step: int) -> None:
        is_hopeless = progress.skipped >= 100 or progress.step == last_step
        if is_hopeless and not progress.samples:
            raise _nothing_usable(skip)
        if not self._has_reported_skips:
            self._say(f"Skipped {skip.key}: {skip.reason}. skipped.jsonl names them all.")
            self._has_reported_skips = True


def _nothing_usable(skip: Skipped) -> UserError:
    return UserError(
        f"data.sources: every sample is skipped, such as {skip.key} in {skip.shard}: {skip.reason}."
    )
