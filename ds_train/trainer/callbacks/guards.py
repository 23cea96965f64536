"""Ends a run that is going wrong: by NaN or Inf, or by skipping too much of its data."""

import logging
from itertools import chain
from typing import TYPE_CHECKING, Any

from ds_train.trainer.callback import Callback
from ds_train.trainer.data import too_many_skips
from ds_train.trainer.run_folder import BAD_STEPS
from ds_train.trainer.step import MicroBatchResult, StepResult

logger = logging.getLogger(__name__)
if TYPE_CHECKING:
    from ds_train.trainer.trainer import Trainer

JUDGED_SAMPLES = 500


class NanGuard(Callback):
    """DeepSpeed skips such an update on every rank. Nothing here reads the device until then."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self._parameters: list[str] = []
        self._in_a_row = 0
        trainer.state.on_skipped_update(self._parameters.extend)

    def before_step(self) -> None:
        self._parameters.clear()

    def after_step(self, result: StepResult) -> None:
        trainer, limit = self.trainer, self.trainer.recipe.train.max_bad_steps
        if result.was_applied:
            self._in_a_row = 0
        elif result.micro_batches and (record := self._record(result)):
            self._in_a_row += 1
            if trainer.folder:
                trainer.folder.log_bad_step(trainer.progress.step, record)
            logger.info(
                f"Step {trainer.progress.step:,} is skipped: NaN or Inf in the {record['cause']} "
                f"({BAD_STEPS})."
            )
            if self._in_a_row >= limit:
                trainer.abort(
                    f"{limit} steps in a row had NaN or Inf in the loss or the gradients "
                    f"(train.max_bad_steps). {BAD_STEPS} names their samples and parameters."
                )

    def _record(self, result: StepResult) -> dict[str, Any] | None:
        own = [name for each in result.micro_batches for name in each.micro_batch.names]
        own_suspects = [name for each in result.micro_batches for name in _suspects(each)]
        everyone = self.trainer.ranks.gather((own, own_suspects, self._parameters))
        samples, suspects, parameters = ([*chain(*each)] for each in zip(*everyone, strict=True))
        if not suspects and self.trainer.state.loss_scaler().get("cur_scale", 1) > 1:
            return None  # fp16 finds its loss scale by overflowing
        return {
            "cause": "loss" if suspects else "gradients",
            "samples": [{"shard": shard, "key": key} for shard, key in sorted(suspects or samples)],
            "parameters": sorted(set(parameters)),
        }


def _suspects(result: MicroBatchResult) -> list[tuple[str, str]]:
    """The samples whose own loss, or else whose micro-batch's, is NaN or Inf."""
    if result.loss.isfinite():
        return []
    names, sums = result.micro_batch.names, (each[0] for each in result.losses.per_sample.values())
    is_finite = sum(sums, result.loss.new_zeros(len(names))).isfinite().tolist()
    return [name for name, is_sound in zip(names, is_finite, strict=True) if not is_sound] or names


class SkipGuard(Callback):
    """Applies `data.max_skipped` to each stretch of `JUDGED_SAMPLES`."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self._skipped = self._drawn = 0

    def after_step(self, result: StepResult) -> None:
        self._skipped += result.totals.faulty
        self._drawn += result.totals.samples + result.totals.faulty
        if self._drawn >= JUDGED_SAMPLES:
            if problem := too_many_skips(self.trainer.recipe, self._skipped, self._drawn):
                self.trainer.abort(f"{problem} skipped.jsonl names them.")
            self._skipped = self._drawn = 0
