"""Validates every `validation.every` steps, and tracks the best result."""

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ds_train.checkpoint.format import Best, Checkpoint
from ds_train.errors import UserError, suggest
from ds_train.evaluation.loss import logged_as
from ds_train.evaluation.metrics import resolve_metric
from ds_train.family import Family
from ds_train.recipe.schema import METRICS
from ds_train.trainer.callback import Callback
from ds_train.trainer.callbacks.validator import Validator
from ds_train.trainer.step import StepResult

logger = logging.getLogger(__name__)
if TYPE_CHECKING:
    from ds_train.trainer.trainer import Trainer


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
        settings, figures = family.recipe.validation, family.assessed_figures()
        metric = settings.metric
        counts = family.counts(family.collate([]))
        metrics = ["loss", *(logged_as(term, family.loss_weights(counts)) for term in counts)]
        metrics += ["accuracy", *METRICS, *(f"generated/{name}" for name in figures or ())]
        is_open = ":" in metric or (figures is None and metric.startswith("generated/"))
        if not (metric in metrics or is_open):
            raise UserError(
                f"validation.metric: there is no '{metric}'. {suggest(metric, metrics)}"
            )
        for name in settings.generating_metrics:
            resolve_metric(name, "validation.metrics")
        if settings.generating_metrics and not family.recipe.has_validation_data:
            raise UserError(
                f"validation: there is nothing to take '{settings.generating_metrics[0]}' on. Set "
                "validation.sources, or give a source a 'holdout'."
            )
        if "clip" in settings.generating_metrics:
            from ds_train.evaluation.clip import read_config

            read_config(settings.clip_model)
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
            scores, unscored = validator.score(engine)
            answers = validator.answer_examples(engine)
            figures, generated = validator.assess(engine)
        line |= scores | figures
        if trainer.folder:
            trainer.folder.log_validation(step, line, [*dict.fromkeys(skipped + unscored)])
            for source, shown in generated.items():
                trainer.folder.add_generated(step, source, shown)
            if answers:
                trainer.folder.add_answers(step, validator.examples, answers)

        # Or tidying up after that checkpoint could remove the best before the next is there.
        trainer.wait_for_checkpoint()
        if metric not in line and not metric.startswith("loss"):
            found = [
                name for name in scores | figures if not name.startswith(("source/", "scored"))
            ]
            trainer.abort(
                f"validation.metric: no validation sample gave '{metric}'. "
                f"{suggest(metric, ['loss', *found])}"
            )
        value, sign = line.get(metric, math.nan), -1 if self._settings.is_maximised else 1
        to_beat = sign * progress.best.value if progress.best else math.inf
        if is_best := step > 0 and sign * value < to_beat:
            progress.best = Best(step=step, value=value, basis=validator.basis, is_extra=False)
        self._validated_step = step
        names = dict.fromkeys(["loss", metric, *self._settings.generating_metrics])
        results = ", ".join(f"{name} {line[name]:.4f}" for name in names if name in line)
        counts = f"{line['samples']:,} samples"
        counts += f" ({line['scored']:,} scored)" if scores else ""
        counts += f", {len(skipped):,} skipped" if skipped else ""
        best = ", the best checkpoint so far" if is_best else ""
        logger.info(f"Validation at step {step:,}: {results} on {counts}{best}")
