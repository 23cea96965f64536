"""Which checkpoints stay: the latest ones, the best in validation, and those under evaluation."""

import math
import shutil
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from ds_train.checkpoint.format import Best, Progress, checkpoint_path, hidden, oldest_first
from ds_train.recipe.schema import CheckpointSection


class Retention:
    def __init__(self, folder: Path, settings: CheckpointSection, progress: Progress) -> None:
        self._folder, self._settings, self._progress = folder, settings, progress
        self._beaten: list[Best] = []
        if progress.best and not self._path(progress.best).exists():
            progress.best = None  # it made way for one that has since been damaged

    def use_basis(self, basis: str | None) -> None:
        """A best that was found in another way is kept, but no longer counts."""
        if self._progress.best and self._progress.best.basis != basis:
            self._progress.keep_best(is_comparable=False)

    def consider(self, result: Best) -> bool:
        """Returns whether it is the new best, whose checkpoint must then be written."""
        rival = self._progress.best
        if not result.value < (rival.value if rival else math.inf):  # nor if it is NaN
            return False
        self._beaten += [rival] if rival else []
        self._progress.best = result
        return True

    def note_timed(self) -> None:
        """Before the current step is saved for no other reason than the time."""
        progress = self._progress
        kept = [step for step in progress.timed if checkpoint_path(self._folder, step).exists()]
        progress.timed = [*kept, progress.step]

    def tidy(self, steps_in_use: Collection[int]) -> None:
        """After a checkpoint has been written. For one rank only."""
        self.link_best()
        progress, keep, keep_timed = self._progress, self._settings.keep, self._settings.keep_timed
        path_of, paths = partial(checkpoint_path, self._folder), oldest_first(self._folder)
        best = [progress.best] if progress.best else []
        extras = {self._path(each) for each in (*best, *self._beaten) if each.is_extra}
        regular = [path for path in paths if path not in extras]
        old = extras.union(regular[:-keep] if keep else ())
        old |= set(map(path_of, progress.timed)) & set(regular[:-keep_timed] if keep_timed else ())
        spared = {*map(path_of, [*steps_in_use, *progress.earlier_bests]), *map(self._path, best)}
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
