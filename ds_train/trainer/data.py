"""A run's data, on one rank: the sources, what they hold out, and its share of each step."""

import shutil
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ds_train.checkpoint.format import Progress
from ds_train.data.dataset import (
    IndexedSource,
    is_all_cached,
    open_sources,
    open_validation_sources,
    visits_in_order,
)
from ds_train.data.loader import Step, load_steps
from ds_train.data.planner import Planner, plan_in_order
from ds_train.data.samples import Skipped, Visit
from ds_train.data.shards import stated_splits
from ds_train.data.sources import splits
from ds_train.data.sources.caching import Builders
from ds_train.distributed.watchdog import Watchdog
from ds_train.errors import SourceError, UserError
from ds_train.family import EncoderUse, Family, Recipe
from ds_train.nn.attention.packed import Kernels
from ds_train.previews import preview_prompts
from ds_train.trainer.summary import describe_data, describe_remarks, describe_validation, log_lines

SURVEYED_SAMPLES = 100_000
_SAMPLES_SEARCHED = 1000  # of a validation source: for a usable one, and for examples
_EXCHANGE = ".indexes"  # in the run folder, while several hosts share the work of indexing


def open_data(
    family: Family[Any], builders: Builders, is_resuming: bool
) -> tuple[list[IndexedSource], list[IndexedSource]]:
    """The training sources, and the validation sources."""
    sources = open_sources(family.recipe.data, builders, family)
    for source in () if is_resuming else sources:
        splits.refuse_mixed(stated_splits(source.shards), source.path)
    validation = open_validation_sources(family.recipe, sources, builders, family)
    for source in validation:
        first_usable(family, source)
    return sources, validation


def encoder_use(recipe: Recipe, sources: Sequence[IndexedSource]) -> EncoderUse:
    is_scored = bool(recipe.validation.generating_metrics)
    is_cached = is_all_cached(sources) and not is_scored
    return EncoderUse(preview_prompts(recipe.sample), is_scored, is_cached)


class TrainingData:
    def __init__(self, family: Family[Any], watchdog: Watchdog, is_resuming: bool) -> None:
        ranks = watchdog.ranks
        self._family, self._ranks = family, ranks
        exchange = family.recipe.run.path / _EXCHANGE if ranks.count > ranks.per_host else None
        builders = Builders(ranks.cores, ranks.rank / ranks.count, exchange)
        self.sources, self.validation = open_data(family, builders, is_resuming)
        if exchange:
            watchdog.gather(None)
            if ranks.is_first:
                shutil.rmtree(exchange, ignore_errors=True)
        self.planner = Planner(family.recipe, self.sources, family.cost)
        self.survey = survey = self.planner.survey(SURVEYED_SAMPLES)
        if not survey.buckets:
            raise nothing_usable(survey.skipped[0])
        faulty = [skip for skip in survey.skipped if skip.is_faulty]
        if problem := too_many_skips(
            family.recipe, len(faulty), survey.buckets.total() + len(faulty)
        ):
            raise UserError(f"{problem} The first is {faulty[0]}.")
        remarks = describe_remarks(family, survey.first) if ranks.is_first else ()
        log_lines(
            [*describe_data(self.sources, survey), *remarks, *describe_validation(self.validation)]
        )

    def steps(
        self, progress: Progress, last_step: int, micro_batch_tokens: int, kernels: Kernels
    ) -> Iterator[Step]:
        ranks, remaining = self._ranks, max(last_step - progress.step, 0)
        plans = islice(self.planner.steps(*progress.place), remaining)
        pins = ranks.device.type == "cuda"
        if ahead := self._family.recipe.data.workers > 0:
            self.planner.fetch_ahead()
        family = self._family
        return load_steps(
            plans, family, ranks.rank, ranks.count, pins, micro_batch_tokens, kernels, ahead
        )

    def epoch(self, progress: Progress) -> float:
        return (sum(progress.cursors) - progress.mandatory_draws) / self.planner.epoch_size

    def metrics(self, progress: Progress) -> dict[str, float]:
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


def nothing_usable(skip: Skipped) -> UserError:
    return SourceError(f"every sample is skipped, such as {skip}.")


def first_usable(family: Family[Any], source: IndexedSource, wanted: int = 0) -> list[Visit]:
    plan = next(plan_in_order(visits_in_order([source]), family.cost, _SAMPLES_SEARCHED + wanted))
    if not plan.visits:
        raise UserError(
            f"validation: every validation sample of {source.path} is skipped, such as "
            f"{plan.skipped[0].key}: {plan.skipped[0].reason}."
        )
    return list(plan.visits)


def too_many_skips(recipe: Recipe, skipped: int, total: int) -> str | None:
    if skipped <= (limit := recipe.data.max_skipped) * total:
        return None
    return (
        f"data.sources: {skipped:,} of {total:,} samples are skipped, more than "
        f"data.max_skipped ({limit:g}). Fix the data, or raise that."
    )
