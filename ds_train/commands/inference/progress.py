"""How far a command has come: a bar on a terminal, and now and then a line elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console

logger = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number that is done."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    has_bar = console.is_interactive and logger.isEnabledFor(logging.INFO)
    columns = progress.MofNCompleteColumn(), progress.BarColumn(), progress.TextColumn(label)
    bar = progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not has_bar,
    )
    task = bar.add_task("", total=total, completed=done)
    started = shown = time.monotonic()

    def advance(count: int) -> None:
        nonlocal shown
        bar.update(task, completed=count)
        if not has_bar and count > done and time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            left = timedelta(seconds=round((shown - started) / (count - done) * (total - count)))
            is_telling = count - done >= min(total / 5, 200)  # the first output waits for its batch
            logger.info(f"{count:,}/{total:,} {label}" + (f"  {left} left" if is_telling else ""))

    with bar:
        yield advance
