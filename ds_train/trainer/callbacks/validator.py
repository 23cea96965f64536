"""What a validation measures: every sample's loss, and scores of what the model generates."""

import hashlib
import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ds_train.checkpoint.migrate import as_first_validated
from ds_train.data.dataset import IndexedSource, visits_in_order
from ds_train.data.loader import load_steps
from ds_train.data.planner import plan_in_order
from ds_train.data.samples import Sample, Skipped, Visit
from ds_train.distributed.ranks import Ranks
from ds_train.errors import SkipSample, UserError
from ds_train.evaluation.jobs import Job, plan_jobs, read_case
from ds_train.evaluation.loss import LossTotals, measure_loss
from ds_train.evaluation.metrics import Scorer, Scores, summarize
from ds_train.family import Assessment, Family, Recipe
from ds_train.generation.batching import AnyRank
from ds_train.generation.prompts import Output, Prompt
from ds_train.nn.attention.packed import Kernels
from ds_train.previews import Captioned
from ds_train.redaction import redacted
from ds_train.trainer.callbacks.metrics import SourceLosses
from ds_train.trainer.callbacks.sharing import share_out
from ds_train.trainer.data import first_usable

_SAMPLES_PER_RANK = 32  # bin-packed at once, where the recipe has no batch size
_BATCHES_AT_ONCE = 8  # on each rank. Their images are held in memory
_NO_MATTER_TO_OUTPUTS = {"every", "prompts", "images", "batch_size", "batch_tokens"}


class Result(NamedTuple):
    line: dict[str, float]
    skipped: list[Skipped]


class Validator:
    """Its methods are collective."""

    def __init__(self, family: Family[Any], sources: Sequence[IndexedSource], ranks: Ranks) -> None:
        self._family, self._sources, self._ranks = family, sources, ranks
        recipe, self._settings = family.recipe, family.recipe.validation
        settings = self._settings
        self.uses_ema = settings.weights != "raw" and recipe.ema.decay is not None
        self.basis = f"{settings.metric} {'ema' if self.uses_ema else 'raw'} {self._digest()}"
        """Two results can be compared only if this is the same."""
        num_assessed = family.start_assessing()
        usable = [first_usable(family, source, num_assessed) for source in sources]
        self.examples = self._find_examples(usable)
        self._assessed = [visits[:num_assessed] for visits in usable]
        self._scorer = None
        if names := settings.generating_metrics:
            # On the CPU, as the layout was chosen for the device's memory without it.
            cpu = torch.device("cpu")
            self._scorer = Scorer(names, "validation.metrics", settings.clip_model, cpu)
            if not next(self._jobs(skipped := list[Skipped]()), None):
                raise UserError(f"validation.metrics: nothing can be scored, as {skipped[0]}.")

    def measure(self, model: nn.Module, micro_batch_tokens: int, kernels: Kernels) -> Result:
        family, ranks = self._family, self._ranks
        per_step = family.recipe.train.batch_size or _SAMPLES_PER_RANK * ranks.count
        plans = plan_in_order(visits_in_order(self._sources), family.cost, per_step)
        by_source = SourceLosses([source.name for source in self._sources], family.loss_weights)
        pins = ranks.device.type == "cuda"
        steps = load_steps(
            plans, family, ranks.rank, ranks.count, pins, micro_batch_tokens, kernels
        )
        totals = LossTotals()
        for share in ranks.gather(measure_loss(family, model, steps, ranks.device, by_source.add)):
            totals.add(share)
        line = totals.means(family) | {"samples": totals.samples, "skipped": len(totals.skipped)}
        return Result(line | by_source.collect(ranks), sorted(totals.skipped))

    def score(self, model: nn.Module) -> Result:
        """By `validation.metrics`. A sample that has nothing to compare with is no fault."""
        if (scorer := self._scorer) is None:
            return Result({}, [])

        def scores(jobs: Sequence[Job], any_rank: AnyRank) -> list[Scores]:
            prompts = [job.case.prompt for job in jobs]
            outputs = list(self._family.generate_share(model, prompts, any_rank))
            return [scorer.score(job.case, each) for job, each in zip(jobs, outputs, strict=True)]

        skipped, by_source = list[Skipped](), defaultdict[str, list[Scores]](list)
        jobs, order = self._jobs(skipped), scorer.names
        at_once = _BATCHES_AT_ONCE * self._family.recipe.sample.batch_size * self._ranks.count
        while taken := list(itertools.islice(jobs, at_once)):
            scored = share_out(self._family, self._ranks, taken, scores)
            for job, own in zip(taken, scored, strict=True):
                if own and job.visit:
                    by_source[self._sources[job.visit.source].name].append(own)
        every = [*itertools.chain(*by_source.values())]
        line = summarize(every, order) | {"scored": len(every)}
        for source, of_source in by_source.items() if len(self._sources) > 1 else ():
            line |= {f"source/{source}/{k}": v for k, v in summarize(of_source, order).items()}
        return Result(line, [skip for skip in skipped if skip.is_faulty])

    def answer_examples(self, model: nn.Module) -> list[Output]:
        prompts = [prompt for prompt, _ in self.examples]
        work = partial(self._family.generate_share, model)
        return share_out(self._family, self._ranks, prompts, work)

    def assess(self, model: nn.Module) -> tuple[dict[str, float], dict[str, list[Captioned]]]:
        """The family's own figures of what it generates, and each source's first outputs."""
        samples = dict[tuple[str, int], Sample]()
        for source, visits in zip(self._sources, self._assessed, strict=True):
            for number, visit in enumerate(visits):
                with suppress(SkipSample):  # `measure` names it, as it does those skipped below
                    samples[source.name, number] = visit.read()
        work = partial(self._family.assess_share, model)
        figures, shown = defaultdict(list), defaultdict[str, list[Captioned]](list)
        assessments = share_out(self._family, self._ranks, [*samples.values()], work)
        for (of_source, number), assessment in zip(samples, assessments, strict=True):
            if isinstance(assessment, Assessment):
                for name, value in assessment.figures.items():
                    figures[f"generated/{name}"].append(value)
                if number < self._settings.examples:
                    shown[of_source] += assessment.shown.items()
        return {name: statistics.fmean(values) for name, values in figures.items()}, shown

    def _jobs(self, skipped: list[Skipped]) -> Iterator[Job]:
        assert self._scorer
        visits = visits_in_order(self._sources, self._settings.limit)
        return plan_jobs(self._family, visits, skipped.append, prepare=self._scorer.checked)

    def _digest(self) -> str:
        recipe, settings = self._family.recipe, self._settings
        stated = recipe.model_dump(
            mode="json", exclude=set(Recipe.model_fields), exclude_defaults=True
        )
        own_sections = as_first_validated(redacted(stated))
        columns = [source.columns for source in (*recipe.data.sources, *settings.sources)]
        task = [[source.fingerprint for source in self._sources], columns, own_sections]
        if recipe.preference:
            task.append(recipe.preference.model_dump(mode="json"))
        if not settings.metric.startswith("loss") or settings.is_maximised:
            unrelated = {"sources", "every", "at_start", "examples"}
            task += [
                settings.model_dump(mode="json", exclude=unrelated, exclude_defaults=True),
                recipe.sample.model_dump(
                    mode="json", exclude=_NO_MATTER_TO_OUTPUTS, exclude_defaults=True
                ),
            ]
        return hashlib.sha256(json.dumps(task).encode()).hexdigest()[:16]

    def _find_examples(self, of_sources: Sequence[list[Visit]]) -> list[tuple[Prompt, str]]:
        """The first validation questions that the family can put, from each source in turn."""
        examples, wanted = list[tuple[Prompt, str]](), self._settings.examples
        in_turn = filter(None, itertools.chain(*itertools.zip_longest(*of_sources)))
        for visit in itertools.islice(in_turn, 10 * wanted):
            if len(examples) == wanted:
                break
            with suppress(SkipSample):
                if (case := read_case(self._family, visit)).reference is not None:
                    examples.append((case.prompt, case.reference))
        return examples
