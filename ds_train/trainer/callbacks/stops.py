"""The requests to save, or to save and exit, that may reach any one rank."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from ds_train.launchers import STOP_SIGNALS
from ds_train.recipe.schema import Recipe

STOP_FILE = "STOP"
_REPEAT_SECONDS = 2  # launchers pass on a Ctrl-C that the rank has already had


class Requests(NamedTuple):
    """How many ranks have each. They are summed with the step's totals."""

    signal: float = 0
    stop_file: float = 0
    time_limit: float = 0
    timed_save: float = 0

    def reason_to_stop(self) -> str | None:
        reasons = (
            "a signal, or the end of the launcher",
            f"the file {STOP_FILE}",
            "run.max_minutes",
        )
        return next((reason for reason, count in zip(reasons, self, strict=False) if count), None)


class Stops:
    def __init__(self, recipe: Recipe, is_first_rank: bool) -> None:
        self._recipe, self._is_first_rank = recipe, is_first_rank
        self._file = recipe.run.path / STOP_FILE
        self.saves_on_time = True
        self._signalled: float | None = None
        self._saved = time.monotonic()
        self._started = self._saved - (time.time() - psutil.Process().create_time())

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Before this, a signal ends the rank at once, as there is nothing to save."""
        self.note_save()
        previous = [signal.signal(number, self._note_signal) for number in STOP_SIGNALS]
        try:
            yield
        finally:
            for number, handler in zip(STOP_SIGNALS, previous, strict=True):
                signal.signal(number, handler)

    def requests(self) -> Requests:
        def have_passed(minutes: float | None, since: float) -> bool:
            return minutes is not None and time.monotonic() - since >= 60 * minutes

        return Requests(
            self._signalled is not None,
            self._is_first_rank and self._file.exists(),
            have_passed(self._recipe.run.max_minutes, self._started),
            self.saves_on_time and have_passed(self._recipe.checkpoint.every_minutes, self._saved),
        )

    def note_save(self) -> None:
        self._saved = time.monotonic()

    def clear(self) -> None:
        """Or the next start would stop too."""
        if self._is_first_rank:
            self._file.unlink(missing_ok=True)

    def _note_signal(self, number: int, _: object) -> None:
        if self._signalled is None:
            self._signalled = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled > _REPEAT_SECONDS:
            raise KeyboardInterrupt
