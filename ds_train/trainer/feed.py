"""A run's data, on one rank: the sources, what they hold out, and its share of each step."""

import shutil
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ds_train.checkpoint.format import Progress
from ds_train.data.caching import Builders
from ds_train.data.dataset import IndexedSource, is_all_cached, open_held_out, open_sources
from ds_train.data.loader import Step, load_steps
from ds_train.data.planner import Planner
from ds_train.data.samples import Skipped
from ds_train.data.shards import refuse_mixed_splits
from ds_train.distributed.watch import Watch
from ds_train.errors import UserError
from ds_train.family import Family
from ds_train.trainer.summary import describe_data, describe_held_out, describe_remarks

SURVEYED_SAMPLES = 100_000
JUDGED_SAMPLES = 500
_EXCHANGE = ".indexes"  # in the run folder, while several hosts share the work of indexing


def open_data(
    family: Family[Any], builders: Builders, is_resuming: bool
) -> tuple[list[IndexedSource], list[IndexedSource]]:
    """The training sources, and the validation sources."""
    sources = open_sources(family.recipe.data, builders, family)
    for source in () if is_resuming else sources:
        refuse_mixed_splits(source.shards, f"data.sources: {source.path}")
    held_out = open_held_out(family.recipe, sources, builders, family)
    family.is_cached = is_all_cached([*sources, *held_out])
    return sources, held_out


class Feed:
    def __init__(
        self, family: Family[Any], watch: Watch, say: Callable[[str], None], is_resuming: bool
    ) -> None:
        ranks = watch.ranks
        self._family, self._ranks, self._say = family, ranks, say
        self._has_reported_skips = False
        self._recently_skipped = self._recently_drawn = 0
        exchange = family.recipe.run.path / _EXCHANGE if ranks.count > ranks.per_host else None
        builders = Builders(ranks.cores, ranks.rank / ranks.count, say, exchange)
        self.sources, self.held_out = open_data(family, builders, is_resuming)
        if exchange:
            watch.gather(None)
            if ranks.is_first:
                shutil.rmtree(exchange, ignore_errors=True)
        self.planner = Planner(family.recipe, self.sources, family.cost)
        self.survey = survey = self.planner.survey(SURVEYED_SAMPLES)
        if not survey.buckets:
            raise _nothing_usable(survey.skipped[0])
        faulty = [skip for skip in survey.skipped if skip.is_faulty]
        if problem := self._too_many(len(faulty), survey.buckets.total() + len(faulty)):
            raise UserError(f"{problem} The first is {faulty[0]}.")
        remarks = describe_remarks(family, survey.first) if ranks.is_first else ()
        for line in (
            *describe_data(self.sources, survey),
            *remarks,
            *describe_held_out(self.held_out),
        ):
            say(line)

    def steps(self, progress: Progress, last_step: int, micro_batch_tokens: int) -> Iterator[Step]:
        ranks, remaining = self._ranks, max(last_step - progress.step, 0)
        plans = islice(self.planner.steps(*progress.place), remaining)
        pins = ranks.device.type == "cuda"
        if ahead := self._family.recipe.data.workers > 0:
            self.planner.fetch_ahead()
        family = self._family
        return load_steps(plans, family, ranks.rank, ranks.count, pins, micro_batch_tokens, ahead)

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
            f"data.max_skipped ({limit:g}). Fix the data, or raise that."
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
    return UserError(f"data.sources: every sample is skipped, such as {skip}.")
