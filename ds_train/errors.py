"""Mistakes that a user can fix, and how they end a command."""

import difflib
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Ends the command with status 2. The message names the file, key or sample, and the fix."""


class SkipSample(Exception):
    """A sample cannot be trained on. The message is the reason recorded in `skipped.jsonl`."""


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    choices = list(choices)
    match = closest(word, choices)
    return f"Did you mean '{match}'?" if match else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def without_traceback() -> Iterator[None]:
    """Turns a user's mistake, or Ctrl-C, into a short message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names and prompts may hold any character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            yield
        except OSError as error:
            if error.filename is None:
                raise
            raise UserError(f"{error.filename}: {error.strerror}.") from None
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # Most mistakes reach every rank. The launcher ends this one once the first has spoken,
            # so the message is printed here only if it is this rank's alone.
            time.sleep(5)
        print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
