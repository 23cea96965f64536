"""Has checkpoints evaluated in the background, and logs what comes of it."""

import logging
import math
import time
from itertools import islice
from typing import TYPE_CHECKING

from ds_train.recipe.option_schema import EvaluationSection
from ds_train.trainer.callback import Callback
from ds_train.trainer.callbacks.eval_jobs import RESULTS, Jobs
from ds_train.trainer.callbacks.eval_results import ResultFiles
from ds_train.trainer.run_folder import RunFolder
from ds_train.trainer.step import StepResult

logger = logging.getLogger(__name__)
if TYPE_CHECKING:
    from ds_train.trainer.trainer import Trainer

_POLL_SECONDS, _WAITING_POLL_SECONDS = 2, 0.25
_MAX_NAMED = 4


class EvaluationJobs(Callback):
    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self._settings, self._queue = trainer.recipe.evaluation, None
        if self._settings and trainer.folder:
            steps = trainer.progress.step, trainer.run.last_step
            self._queue = EvaluationQueue(self._settings, trainer.folder, *steps)
            self._poll()

    def after_step(self, result: StepResult) -> None:
        self._poll()

    def after_checkpoint(self, step: int) -> None:
        if self._queue and step not in self.trainer.progress.timed:
            self._queue.add(step)
        self._poll()

    def on_end(self) -> None:
        if self._settings and self.trainer.is_finished:
            self._wait(self._settings.wait_minutes)
        if self._queue:
            self._queue.close()
            self.trainer.checkpoints_in_use = self._queue.unfinished

    def _poll(self) -> None:
        if self._queue:
            self._queue.poll()
            self.trainer.checkpoints_in_use = self._queue.unfinished

    def _wait(self, minutes: float) -> None:
        """All ranks go round together, because a request to stop may reach any one of them."""
        trainer, queue, deadline = self.trainer, self._queue, time.monotonic() + 60 * minutes
        trainer.watchdog.enter("waiting for evaluations", is_timed=False)
        if queue and queue.unfinished and minutes:
            count = len(queue.unfinished)
            logger.info(f"Waiting up to {minutes:g} minutes for {count:,} evaluation(s).")
        while trainer.goes_on_waiting(
            bool(queue and queue.unfinished) and time.monotonic() < deadline
        ):
            if trainer.stop_reason:
                logger.info(f"{trainer.stop_reason}: no longer waiting.")
                return
            time.sleep(_WAITING_POLL_SECONDS)
            self._poll()


class EvaluationQueue:
    """On the first rank."""

    def __init__(
        self,
        settings: EvaluationSection,
        folder: RunFolder,
        resumed_step: int,
        last_step: int,
    ) -> None:
        self._folder = folder
        self._every, self._last_step = settings.every or 1, last_step
        self._files = ResultFiles(folder.path / RESULTS)
        self._files.set_aside_after(resumed_step)
        self._jobs = Jobs(settings, folder.path)
        self._jobs.resume(resumed_step, self._is_due(resumed_step), evaluated=self._files.read())
        self._polled_at = -math.inf

    @property
    def unfinished(self) -> list[int]:
        """The steps whose commands run or wait their turn, and so need their checkpoints."""
        return self._jobs.unfinished

    def add(self, step: int) -> None:
        """Once its checkpoint is complete."""
        if self._is_due(step):
            self._jobs.add(step)
            self.poll(at_once=True)

    def poll(self, at_once: bool = False) -> None:
        if at_once or time.monotonic() - self._polled_at >= _POLL_SECONDS:
            self._catch_up(is_final=False)

    def close(self) -> None:
        """Commands that still run are left to it."""
        self._catch_up(is_final=True)
        if self.unfinished:
            steps = ", ".join(map(str, self.unfinished))
            logger.info(
                f"The evaluation of step(s) {steps} has not ended. The next start of this run "
                "logs its results."
            )

    def _is_due(self, step: int) -> bool:
        return step > 0 and (step % self._every == 0 or step == self._last_step)

    def _catch_up(self, is_final: bool) -> None:
        self._polled_at = time.monotonic()
        done, results = self._jobs.advance(), self._files.read(is_final)
        for step in done:
            if step not in results:
                logger.info(f"The command for step {step:,} has ended, with no results so far.")
        for step, metrics in sorted(results.items()):
            if new := self._folder.log_evaluation(step, metrics):
                named = [f"{name} {value:.4g}" for name, value in islice(new.items(), _MAX_NAMED)]
                more = f" and {len(new) - _MAX_NAMED:,} more" if len(new) > _MAX_NAMED else ""
                logger.info(f"Evaluation of step {step:,}: {', '.join(named)}{more}")
