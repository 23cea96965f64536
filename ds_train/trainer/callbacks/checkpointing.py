"""When checkpoints are written, and which stay: the latest, the best, and those in use."""

import math
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ds_train.checkpoint.format import Best, Progress, checkpoint_path, hidden, oldest_first
from ds_train.recipe.schema import CheckpointSection
from ds_train.trainer.callback import Callback
from ds_train.trainer.step import Request, StepResult

if TYPE_CHECKING:
    from ds_train.trainer.trainer import Trainer


class Checkpointing(Callback):
    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self._settings, self._progress = trainer.recipe.checkpoint, trainer.progress
        self._retention = Retention(trainer.checkpointer.folder, self._settings, self._progress)
        self._lap, self._saved_at = self._current_lap(), time.monotonic()
        if trainer.run.start.checkpoint and trainer.ranks.is_first:
            self._retention.link_best()

    def requests(self) -> Iterator[Request]:
        minutes = self._settings.every_minutes
        is_time = minutes and time.monotonic() - self._saved_at >= 60 * minutes
        if is_time and self.trainer.checkpointer.has_room_for_timed:
            yield Request.TIMED_CHECKPOINT

    def after_step(self, result: StepResult) -> None:
        trainer, progress, jobs = self.trainer, self._progress, self.trainer.recipe.evaluation
        lap_before, self._lap = self._lap, self._current_lap()
        is_evaluated = bool(jobs and jobs.every and trainer.is_due(jobs.every))
        is_scheduled = (
            self._lap != lap_before or trainer.is_due(self._settings.every) or is_evaluated
        )
        is_timed = not is_scheduled and Request.TIMED_CHECKPOINT in trainer.requests
        best = progress.best if progress.best and progress.best.step == progress.step else None
        if best:
            best.is_extra = not (is_scheduled or is_timed)
            self._retention.note_best(best)
        if is_timed and self._settings.keep_timed:
            self._retention.note_timed()
        if is_scheduled or is_timed or best:
            trainer.save_checkpoint()
            self._saved_at = time.monotonic()

    def after_checkpoint(self, step: int) -> None:
        self._tidy()

    def on_end(self) -> None:
        self._tidy()

    def _current_lap(self) -> int:
        """How often `checkpoint.every_epochs` has passed."""
        laps = self.trainer.run.data.epoch(self._progress) / (
            self._settings.every_epochs or math.inf
        )
        return int(round(laps, 9))  # 0.3 / 0.1 falls just short of 3

    def _tidy(self) -> None:
        if self.trainer.ranks.is_first:
            self._retention.tidy(self.trainer.checkpoints_in_use)


class Retention:
    def __init__(self, folder: Path, settings: CheckpointSection, progress: Progress) -> None:
        self._folder, self._settings, self._progress = folder, settings, progress
        self._bests = [progress.best] if progress.best else []
        """All that this start has had."""

    def note_best(self, best: Best) -> None:
        self._bests.append(best)

    def note_timed(self) -> None:
        """Before the current step is saved for no other reason than the time."""
        progress = self._progress
        kept = [step for step in progress.timed if checkpoint_path(self._folder, step).exists()]
        progress.timed = [*kept, progress.step]

    def tidy(self, steps_in_use: Collection[int]) -> None:
        """While no checkpoint is being written. For one rank only."""
        self.link_best()
        progress, keep, keep_timed = self._progress, self._settings.keep, self._settings.keep_timed
        path_of, paths = partial(checkpoint_path, self._folder), oldest_first(self._folder)
        best = [progress.best] if progress.best else []
        extras = {self._path(each) for each in (*best, *self._bests) if each.is_extra}
        regular = [path for path in paths if path not in extras]
        old = extras.union(regular[:-keep] if keep else ())
        old |= set(map(path_of, progress.timed)) & set(regular[:-keep_timed] if keep_timed else ())
        spared = {
            *map(path_of, [*steps_in_use, *progress.earlier_bests]),
            *map(self._path, best),
        }
        for path in paths[:-1]:
            if path in old - spared:
                shutil.rmtree(path.rename(hidden(path)))  # a kill must not leave half in view

    def link_best(self) -> None:
        """The manifest is what counts. The link is a convenience, which some file systems lack."""
        link, scratch = self._folder / "best", self._folder / ".best.partial"
        if link.exists() and not link.is_symlink():
            return  # the user's own
        with suppress(OSError):
            scratch.unlink(missing_ok=True)
            if (best := self._progress.best) is None:
                link.unlink(missing_ok=True)
                return
            scratch.symlink_to(self._path(best).name)
            scratch.replace(link)

    def _path(self, best: Best) -> Path:
        return checkpoint_path(self._folder, best.step)
