"""What the user sees while a run goes on: a bar on a terminal, and plain lines elsewhere."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta

from rich import progress
from rich.console import Console

logger = logging.getLogger(__name__)


class ProgressBar:
    def __init__(self, steps: range, last_step: int, is_first_rank: bool) -> None:
        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._has_bar = is_first_rank and console.is_interactive
        self._bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,  # a thread that prints could hold a lock as the loader forks
            expand=True,
            disable=not self._has_bar,
        )
        self._task = self._bar.add_task("", completed=steps.start - 1, total=last_step)
        self._first_step, self._last_step, self._step = steps.start, last_step, 0
        self._figures = ""
        self._started = self._drawn = 0.0

    def start(self) -> None:
        if self._has_bar:
            self._bar.start()
            self._bar.console.show_cursor()  # or a killed run would leave the terminal without one

    def stop(self) -> None:
        if self._has_bar:
            self._bar.stop()

    def advance(self, step: int) -> None:
        self._step, now = step, time.monotonic()
        if step == self._first_step:
            self._started = now  # the first step pays for start-up, and predicts nothing
        if now - self._drawn > 0.2:
            self._draw()

    def show(self, line: Mapping[str, float]) -> None:
        self._figures = (
            f"loss {line['loss']:.4f}  grad {line['grad_norm']:.3g}  lr {line['lr']:.2e}  "
            f"{line['samples_per_second']:,.1f} samples/s  "
        )
        self._draw()
        if not self._has_bar:
            logger.info(f"step {self._step}/{self._last_step}  {self._status()}")

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        self._bar.update(self._task, completed=self._step, description=self._status(), refresh=True)

    def _status(self) -> str:
        if self._step == self._first_step:
            return self._figures.rstrip()
        pace = (time.monotonic() - self._started) / (self._step - self._first_step)
        left = timedelta(seconds=round(pace * (self._last_step - self._step)))
        return f"{self._figures}{left} left"
