"""The loss on validation data: every sample once, with the same noise each time."""

import hashlib
import itertools
import json
import logging
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_train.checkpoint.format import Best, Checkpoint
from ds_train.checkpoint.migrate import as_first_validated
from ds_train.data.dataset import IndexedSource, visits_in_order
from ds_train.data.loader import load_steps
from ds_train.data.planner import plan_in_order
from ds_train.data.samples import Skipped, Visit
from ds_train.distributed.ranks import Ranks
from ds_train.errors import SkipSample, UserError, suggest
from ds_train.family import Family, Prompt, Recipe
from ds_train.nn.attention.packed import Kernels
from ds_train.nn.execution.transfer import to_device
from ds_train.previews import Captioned
from ds_train.redaction import redacted
from ds_train.trainer.callback import Callback
from ds_train.trainer.callbacks.metrics import SourceLosses, weighted_means
from ds_train.trainer.data import first_usable
from ds_train.trainer.step import StepResult

logger = logging.getLogger(__name__)
if TYPE_CHECKING:
    from ds_train.trainer.trainer import Trainer

_SAMPLES_PER_RANK = 32  # bin-packed at once, where the recipe has no batch size


class Result(NamedTuple):
    line: dict[str, float]
    skipped: list[Skipped]


class Validation(Callback):
    """It also tracks the best result, whose step `Checkpointing` then saves."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        run, progress = trainer.run, trainer.progress
        sources, self._settings = run.data.validation, trainer.recipe.validation
        self._validator = Validator(run.family, sources, trainer.ranks) if sources else None
        self._validated_step = progress.step - 1 if run.start.owes_validation else progress.step
        basis = self._validator.basis if self._validator else None
        if progress.best and progress.best.basis != basis:
            progress.keep_best(is_comparable=False)

    @staticmethod
    def check(family: Family[Any], resumed: Checkpoint | None, num_ranks: int) -> None:
        metric = family.recipe.validation.metric
        metrics = ["loss", *(f"loss/{term}" for term in family.counts(family.collate([])))]
        if metric not in metrics:
            raise UserError(
                f"validation.metric: there is no '{metric}'. {suggest(metric, metrics)}"
            )
        if family.recipe.has_validation_data:
            family.start_assessing()  # for its refusals

    def on_start(self) -> None:
        if self._is_owed if self.trainer.progress.step else self._settings.at_start:
            self._validate()

    def after_step(self, result: StepResult) -> None:
        if self._is_owed:
            self._validate()

    def manifest_fields(self) -> Mapping[str, Any]:
        return {"owes_validation": self._is_owed}

    @property
    def _is_owed(self) -> bool:
        is_due = self._validator is not None and self.trainer.is_due(self._settings.every)
        return is_due and self._validated_step < self.trainer.progress.step

    def _validate(self) -> None:
        if (validator := self._validator) is None:
            return
        trainer, progress, metric = self.trainer, self.trainer.progress, self._settings.metric
        step, engine, choice = progress.step, trainer.engine, trainer.tuner.choice
        kernels = choice.kernels(trainer.recipe.train, trainer.ranks.device, trainer.run.precision)
        trainer.watchdog.enter(f"validating step {step:,}")
        with trainer.evaluating("validation", validator.uses_ema):
            line, skipped = validator.measure(engine, choice.micro_batch_tokens, kernels)
            questions = [prompt for prompt, _ in validator.examples]
            answers = trainer.family.generate(engine, questions) if questions else []
            figures, generated = validator.assess(engine)
        if trainer.folder:
            trainer.folder.log_validation(step, line | figures, skipped)
            for source, shown in generated.items():
                trainer.folder.add_generated(step, source, shown)
            if answers:
                trainer.folder.add_answers(step, validator.examples, answers)

        # Or tidying up after that checkpoint could remove the best before the next is there.
        trainer.wait_for_checkpoint()
        value = line.get(metric, math.nan)
        is_best = step > 0 and value < (progress.best.value if progress.best else math.inf)
        if is_best:
            progress.best = Best(step=step, value=value, basis=validator.basis, is_extra=False)
        self._validated_step = step
        skips = f", {len(skipped):,} skipped" if skipped else ""
        logger.info(
            f"Validation at step {step:,}: {metric} {value:.4f} on {line['samples']:,} samples"
            f"{skips}{', the best checkpoint so far' if is_best else ''}"
        )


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

    def measure(self, model: nn.Module, micro_batch_tokens: int, kernels: Kernels) -> Result:
        """Collective."""
        family, ranks = self._family, self._ranks
        per_step = family.recipe.train.batch_size or _SAMPLES_PER_RANK * ranks.count
        plans = plan_in_order(visits_in_order(self._sources), family.cost, per_step)
        by_source = SourceLosses([source.name for source in self._sources], family.loss_weights)
        sums = torch.zeros(len(self._terms), dtype=torch.float64, device=ranks.device)
        counts, num_samples, skipped = Counter[str](), 0, []
        pins = ranks.device.type == "cuda"
        steps = load_steps(
            plans, family, ranks.rank, ranks.count, pins, micro_batch_tokens, kernels
        )
        for step in steps:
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
        """The first validation questions that the family can put, from each source in turn."""
        family, examples = self._family, list[tuple[Prompt, str]]()
        wanted = family.recipe.validation.examples
        in_turn = filter(None, itertools.chain(*itertools.zip_longest(*of_sources)))
        for visit in itertools.islice(in_turn, 10 * wanted):
            with suppress(SkipSample):
                if len(examples) < wanted and (example := family.example(visit.read())):
                    examples.append(example)
        return examples
