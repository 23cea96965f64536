"""Has checkpoints evaluated in the background, and logs what comes of it. On the first rank."""

import math
import time
from collections.abc import Callable
from itertools import islice

from ds_train.recipe.option_schema import EvaluationSection
from ds_train.trainer.callbacks.eval_jobs import RESULTS, Jobs
from ds_train.trainer.callbacks.eval_results import ResultFiles
from ds_train.trainer.run_folder import RunFolder

_POLL_SECONDS = 2
_MAX_NAMED = 4


class Evaluation:
    def __init__(
        self,
        settings: EvaluationSection,
        folder: RunFolder,
        resumed_step: int,
        last_step: int,
        say: Callable[[str], None],
    ) -> None:
        self._folder, self._say = folder, say
        self._every, self._last_step = settings.every or 1, last_step
        self._files = ResultFiles(folder.path / RESULTS, say)
        self._files.set_aside_after(resumed_step)
        self._jobs = Jobs(settings, folder.path, say)
        self._jobs.resume(resumed_step, self._is_due(resumed_step), evaluated=self._files.read())
        self._polled_at = -math.inf
        self.poll()

    @property
    def unfinished(self) -> list[int]:
        """The steps whose commands run or wait their turn, and so need their checkpoints."""
        return self._jobs.unfinished

    def add(self, step: int) -> None:
        """Once its checkpoint is whole."""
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
            self._say(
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
                self._say(f"The command for step {step:,} has ended, with no results so far.")
        for step, figures in sorted(results.items()):
            if new := self._folder.log_evaluation(step, figures):
                named = [f"{name} {value:.4g}" for name, value in islice(new.items(), _MAX_NAMED)]
                more = f" and {len(new) - _MAX_NAMED:,} more" if len(new) > _MAX_NAMED else ""
                self._say(f"Evaluation of step {step:,}: {', '.join(named)}{more}")
