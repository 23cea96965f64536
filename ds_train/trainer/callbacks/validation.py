"""The loss on held-out data: every sample once, with the same draws each time."""

import hashlib
import itertools
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_train.checkpoint.migrate import as_first_validated
from ds_train.data.dataset import IndexedSource, visits_in_order
from ds_train.data.loader import load_steps, to_device
from ds_train.data.planner import plan_in_order
from ds_train.data.samples import Skipped, Visit
from ds_train.distributed.ranks import Ranks
from ds_train.errors import SkipSample, UserError, suggest
from ds_train.family import Family, Prompt, Recipe
from ds_train.redaction import redacted
from ds_train.sheets import Captioned
from ds_train.trainer.callbacks.by_source import SourceLosses, weighted_means

_SAMPLES_PER_RANK = 32  # dealt at once, where the recipe has no batch size
_SAMPLES_SEARCHED = 1000  # for a usable one, and for examples


class Result(NamedTuple):
    line: dict[str, float]
    skipped: list[Skipped]


def check_metric(family: Family[Any]) -> None:
    metric = family.recipe.validation.metric
    metrics = ["loss", *(f"loss/{term}" for term in family.counts(family.collate([])))]
    if metric not in metrics:
        raise UserError(f"validation.metric: there is no '{metric}'. {suggest(metric, metrics)}")


def first_usable(family: Family[Any], source: IndexedSource, wanted: int = 0) -> list[Visit]:
    plan = next(plan_in_order(visits_in_order([source]), family.cost, _SAMPLES_SEARCHED + wanted))
    if not plan.visits:
        raise UserError(
            f"validation: every held-out sample of {source.path} is skipped, such as "
            f"{plan.skipped[0].key}: {plan.skipped[0].reason}."
        )
    return list(plan.visits)


class Validator:
    def __init__(self, family: Family[Any], sources: Sequence[IndexedSource], ranks: Ranks) -> None:
        self._family, self._sources, self._ranks = family, sources, ranks
        self._terms = list(family.counts(family.collate([])))
        recipe, settings = family.recipe, family.recipe.validation
        self.uses_ema = settings.weights != "raw" and recipe.ema.decay is not None
        stated = recipe.model_dump(
            mode="json", exclude=set(Recipe.model_fields), exclude_defaults=True
        )
        own_sections = as_first_validated(redacted(stated))
        columns = [source.columns for source in (*recipe.data.sources, *settings.sources)]
        task = json.dumps([[source.fingerprint for source in sources], columns, own_sections])
        digest = hashlib.sha256(task.encode()).hexdigest()[:16]
        self.basis = f"{settings.metric} {'ema' if self.uses_ema else 'raw'} {digest}"
        """Two results can be compared only if this is the same."""
        num_assessed = family.start_assessing()
        usable = [first_usable(family, source, num_assessed) for source in sources]
        self.examples = self._find_examples(usable)
        self._assessed = [visits[:num_assessed] for visits in usable]

    def measure(self, model: nn.Module, micro_batch_tokens: int) -> Result:
        """Collective."""
        family, ranks = self._family, self._ranks
        per_step = family.recipe.train.batch_size or _SAMPLES_PER_RANK * ranks.count
        plans = plan_in_order(visits_in_order(self._sources), family.cost, per_step)
        by_source = SourceLosses([source.name for source in self._sources], family.loss_weights)
        sums = torch.zeros(len(self._terms), dtype=torch.float64, device=ranks.device)
        counts, num_samples, skipped = Counter[str](), 0, []
        pins = ranks.device.type == "cuda"
        for step in load_steps(plans, family, ranks.rank, ranks.count, pins, micro_batch_tokens):
            skipped += step.skipped
            for micro_batch in step.micro_batches:
                losses = family.losses(
                    model, family.prepare(to_device(micro_batch.batch, ranks.device))
                )
                sums += torch.stack([losses.sums[term].double() for term in self._terms])
                by_source.add(losses.per_sample, micro_batch.sources)
                counts.update(micro_batch.counts)
                num_samples += len(micro_batch.sources)

        local = torch.tensor([num_samples, *(counts[t] for t in self._terms)], dtype=torch.float64)
        all_samples, *all_counts = self._over_ranks(local)
        named_counts = dict(zip(self._terms, all_counts, strict=True))
        named_sums = dict(zip(self._terms, self._over_ranks(sums), strict=True))
        skipped = sorted(skip for of_rank in ranks.gather(skipped) for skip in of_rank)
        line = weighted_means(named_sums, named_counts, family.loss_weights(named_counts))
        line |= {"samples": int(all_samples), "skipped": len(skipped)} | by_source.collect(ranks)
        return Result(line, skipped)

    def assess(self, model: nn.Module) -> tuple[dict[str, float], dict[str, list[Captioned]]]:
        """The figures of what the model generates, and for each source its first outputs."""
        figures, shown = defaultdict(list), defaultdict[str, list[Captioned]](list)
        for source, visits in zip(self._sources, self._assessed, strict=True):
            for number, visit in enumerate(visits):
                with suppress(SkipSample):  # `measure` names it
                    if assessment := self._family.assess(model, visit.read()):
                        for name, value in assessment.figures.items():
                            figures[f"generated/{name}"].append(value)
                        if number < self._family.recipe.validation.examples:
                            shown[source.name] += assessment.shown.items()
        return {name: statistics.fmean(values) for name, values in figures.items()}, shown

    def _over_ranks(self, values: Tensor) -> list[float]:
        return self._ranks.sum(values).tolist()

    def _find_examples(self, of_sources: Sequence[list[Visit]]) -> list[tuple[Prompt, str]]:
        """The first held-out questions that the family can put, from each source in turn."""
        family, examples = self._family, list[tuple[Prompt, str]]()
        wanted = family.recipe.validation.examples
        in_turn = filter(None, itertools.chain(*itertools.zip_longest(*of_sources)))
        for visit in itertools.islice(in_turn, 10 * wanted):
            with suppress(SkipSample):
                if len(examples) < wanted and (example := family.example(visit.read())):
                    examples.append(example)
        return examples
