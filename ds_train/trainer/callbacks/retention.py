"""Which checkpoints stay: the latest ones, the best in validation, and those under evaluation."""

import math
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ds_train.checkpoint.format import Best, Progress, checkpoint_path, hidden, oldest_first


class Retention:
    def __init__(self, folder: Path, keep: int | None, progress: Progress) -> None:
        self._folder, self._keep, self._progress = folder, keep, progress
        self._beaten: list[Best] = []
        if progress.best and not self._path(progress.best).exists():
            progress.best = None  # it made way for one that has since been damaged

    def consider(self, result: Best) -> bool:
        """Returns whether it is the new best, whose checkpoint must then be written."""
        best = self._progress.best
        rival = best if best and best.basis == result.basis else None
        if not result.value < (rival.value if rival else math.inf):  # nor if it is not a number
            return False
        self._beaten += [rival] if rival else []
        self._progress.best = result
        return True

    def tidy(self, steps_in_use: Collection[int]) -> None:
        """After a checkpoint has been written. For one rank only."""
        self.link_best()
        best = self._progress.best
        extras = [self._path(each) for each in (best, *self._beaten) if each and each.is_extra]
        spared = {checkpoint_path(self._folder, step) for step in steps_in_use}
        spared |= {self._path(best)} if best else set()
        regular = [path for path in oldest_first(self._folder) if path not in extras]
        for path in extras + (regular[: -self._keep] if self._keep else []):
            if path.exists() and path not in spared:
                shutil.rmtree(path.rename(hidden(path)))  # a kill must not leave half in view

    def link_best(self) -> None:
        """The manifest is what counts. The link is a convenience, which some file systems lack."""
        link, scratch = self._folder / "best", self._folder / ".best.partial"
        with suppress(OSError):
            scratch.unlink(missing_ok=True)
            if (best := self._progress.best) is None:
                link.unlink(missing_ok=True)
                return
            scratch.symlink_to(self._path(best).name)
            scratch.replace(link)

    def _path(self, best: Best) -> Path:
        return checkpoint_path(self._folder, best.step)
