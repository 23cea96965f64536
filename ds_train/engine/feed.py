"""A run's data, on one rank: the sources, what they hold out, and its share of each step."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ds_train.data.caching import Builders
from ds_train.data.dataset import is_all_cached, open_held_out, open_sources
from ds_train.data.loader import Step, load_steps
from ds_train.data.planner import Planner
from ds_train.data.samples import Skipped
from ds_train.engine.checkpoint import Progress
from ds_train.engine.ranks import Ranks
from ds_train.engine.summary import describe_data, describe_held_out
from ds_train.errors import UserError
from ds_train.family import Family

SURVEYED_SAMPLES = 100_000
JUDGED_SAMPLES = 500


class Feed:
    def __init__(self, family: Family[Any], ranks: Ranks, say: Callable[[str], None]) -> None:
        self._family, self._ranks, self._say = family, ranks, say
        self._has_reported_skips = False
        self._recently_skipped = self._recently_drawn = 0
        builders = Builders(ranks.cores, ranks.rank / ranks.count, say)
        self.sources = open_sources(family.recipe.data, builders, family)
        self.held_out = open_held_out(family.recipe, self.sources, builders, family)
        family.is_cached = is_all_cached([*self.sources, *self.held_out])
        self.planner = Planner(family.recipe, self.sources, family.cost, family.costs_together)
        self.survey = survey = self.planner.survey(SURVEYED_SAMPLES)
        if not survey.buckets:
            raise _nothing_usable(survey.skipped[0])
        faulty = [skip for skip in survey.skipped if skip.is_faulty]
        if problem := self._too_many(len(faulty), survey.buckets.total() + len(faulty)):
            shard, key, reason = faulty[0]
            raise UserError(f"{problem} The first is {key} in {shard}: {reason}.")
        for line in (*describe_data(self.sources, survey), *describe_held_out(self.held_out)):
            say(line)

    def steps(self, progress: Progress, last_step: int, micro_batch_tokens: int) -> Iterator[Step]:
        ranks, remaining = self._ranks, max(last_step - progress.step, 0)
        plans = islice(self.planner.steps(*progress.place), remaining)
        pins = ranks.device.type == "cuda"
        return load_steps(plans, self._family, ranks.rank, ranks.count, pins, micro_batch_tokens)

    def epoch(self, progress: Progress) -> float:
        return (sum(progress.cursors) - progress.mandatory_draws) / self.planner.epoch_size

    def count_skips(self, samples: int, skipped: int) -> str | None:
        """After each step. Returns why the run cannot go on, if too many were skipped of late."""
        self._recently_skipped += skipped
        self._recently_drawn += samples + skipped
        if self._recently_drawn < JUDGED_SAMPLES:
            return None
        problem = self._too_many(self._recently_skipped, self._recently_drawn)
        self._recently_skipped = self._recently_drawn = 0
        return problem and f"{problem} skipped.jsonl names them."

    def _too_many(self, skipped: int, drawn: int) -> str | None:
        if skipped <= (limit := self._family.recipe.data.max_skipped) * drawn:
            return None
        return (
            f"data.sources: {skipped:,} of {drawn:,} samples are skipped, more than "
            f"data.max_skipped ({limit:g}). Mend the data, or raise that."
        )

    def figures(self, progress: Progress) -> dict[str, float]:
        line = {
            "epoch": self.epoch(progress),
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
