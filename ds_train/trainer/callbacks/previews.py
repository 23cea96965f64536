"""Generates from `sample.prompts` every `sample.every` steps, with the EMA if there is one."""

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

from ds_train.checkpoint.format import Checkpoint
from ds_train.family import Family
from ds_train.previews import preview_prompts
from ds_train.trainer.callback import Callback
from ds_train.trainer.callbacks.sharing import share_out
from ds_train.trainer.step import StepResult

logger = logging.getLogger(__name__)
if TYPE_CHECKING:
    from ds_train.trainer.trainer import Trainer


class Previews(Callback):
    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self._prompts = preview_prompts(trainer.recipe.sample, trainer.family.is_batched)

    @staticmethod
    def check(family: Family[Any], resumed: Checkpoint | None, num_ranks: int) -> None:
        for prompt in preview_prompts(family.recipe.sample):
            family.check_prompt(prompt)

    def on_start(self) -> None:
        if self.trainer.watchdog.gather(self.trainer.run.start.owes_preview)[0]:
            self._generate()

    def after_step(self, result: StepResult) -> None:
        if self._prompts and self.trainer.is_due(self.trainer.recipe.sample.every):
            self._generate()

    def _generate(self) -> None:
        trainer, step = self.trainer, self.trainer.progress.step
        trainer.watchdog.enter(f"sampling at step {step:,}")
        with trainer.evaluating("preview", ema=True):
            work = partial(trainer.family.generate_share, trainer.engine)
            outputs = share_out(trainer.family, trainer.ranks, self._prompts, work)
        if trainer.folder:
            logger.info(f"Wrote {trainer.folder.add_preview(step, self._prompts, outputs)}")
