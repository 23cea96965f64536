"""What the user sees while a run goes on: a bar on a terminal, and plain lines elsewhere."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich import progress
from rich.console import Console

from ds_train.terminal import printable_line


class Display:
    """Prints on the first rank only."""

    def __init__(self, is_first_rank: bool) -> None:
        self._console = Console(
            quiet=not is_first_rank, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._console.on_broken_pipe = self._ask_to_stop  # type: ignore[method-assign]
        self._has_bar = is_first_rank and self._console.is_interactive
        self._bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,  # a thread that prints could hold a lock as the loader forks
            expand=True,
            disable=not self._has_bar,
        )
        self._task = self._bar.add_task("")
        self._figures = ""
        self._first_step = self._last_step = self._step = 0
        self._started = self._drawn = 0.0

    def say(self, message: str) -> None:
        self._console.print(printable_line(message))

    @contextmanager
    def bar(self, step: int, last_step: int) -> Iterator[None]:
        self._first_step, self._last_step = step + 1, last_step
        self._bar.update(self._task, completed=step, total=last_step)
        with self._bar if self._has_bar else nullcontext():
            self._console.show_cursor()  # or a killed run would leave the terminal without one
            yield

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
            self.say(f"step {self._step}/{self._last_step}  {self._status()}")

    def _ask_to_stop(self) -> None:
        """Under pdsh, a closed output is the only sign that the launcher has gone."""
        self._console.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        os.kill(os.getpid(), signal.SIGTERM)

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        self._bar.update(self._task, completed=self._step, description=self._status(), refresh=True)

    def _status(self) -> str:
        if self._step == self._first_step:
            return self._figures.rstrip()
        pace = (time.monotonic() - self._started) / (self._step - self._first_step)
        left = timedelta(seconds=round(pace * (self._last_step - self._step)))
        return f"{self._figures}{left} left"
