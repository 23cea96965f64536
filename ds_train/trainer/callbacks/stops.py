"""Asks all ranks to save and stop: on a signal, the STOP file, or `run.max_minutes`."""

import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import psutil

from ds_train.processes import STOP_SIGNALS
from ds_train.trainer.callback import Callback
from ds_train.trainer.step import Request

if TYPE_CHECKING:
    from ds_train.trainer.trainer import Trainer

STOP_FILE = "STOP"
_REPEAT_SECONDS = 2  # launchers pass on a Ctrl-C that the rank has already had


class StopRequests(Callback):
    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self._file = trainer.recipe.run.path / STOP_FILE
        self._signal: tuple[Request, float] | None = None
        self._started = time.monotonic() - (time.time() - psutil.Process().create_time())

    def on_start(self) -> None:
        """Before this, a signal ends the rank at once, as there is nothing to save."""
        cleanups = self.trainer.cleanups
        for number in STOP_SIGNALS:
            cleanups.callback(signal.signal, number, signal.signal(number, self._note_signal))
        cleanups.callback(self._remove_file)

    def requests(self) -> Iterator[Request]:
        minutes = self.trainer.recipe.run.max_minutes
        if self._signal:
            yield self._signal[0]
        if self.trainer.ranks.is_first and self._file.exists():
            yield Request.STOP_FILE
        if minutes and time.monotonic() - self._started >= 60 * minutes:
            yield Request.TIME_LIMIT

    def _note_signal(self, number: int, _: object) -> None:
        if self._signal is None:
            self._signal = Request[signal.Signals(number).name], time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signal[1] > _REPEAT_SECONDS:
            raise KeyboardInterrupt

    def _remove_file(self) -> None:
        """Or the next start would stop too."""
        if self.trainer.ranks.is_first and self.trainer.stop_reason:
            self._file.unlink(missing_ok=True)
