"""Mistakes that a user can fix, and how they end a command."""

import difflib
import errno
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ds_train.redaction import without_secrets
from ds_train.terminal import echo_error, echo_traceback

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class UserError(Exception):
    """Ends the command with status 2. The message names the file, key or sample, and the fix."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class SourceError(UserError):
    """About a source. `key` is the recipe's list that names it."""

    def __init__(self, problem: str, key: str = "data.sources") -> None:
        super().__init__(problem, key)  # so that it can be pickled, on its way from a worker
        self.problem, self.key = problem, key

    def __str__(self) -> str:
        return without_secrets(f"{self.key}: {self.problem}")


class SkipSample(Exception):
    """A sample cannot be trained on. The message is the reason recorded in `skipped.jsonl`."""


class FilteredOut(SkipSample):
    """A sound sample that a setting leaves out. It does not count against `data.max_skipped`."""


def closest(word: str, choices: Iterable[str]) -> str | None:
    """Only a near miss: most of its letters in order, or one letter that differs."""
    word, by_lower_case = word.lower(), {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word, by_lower_case, n=1, cutoff=0.75) or [
        choice
        for choice in by_lower_case
        if len(choice) == len(word) > 2 and sum(map(str.__ne__, choice, word)) == 1
    ]
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    choices = list(choices)
    match = closest(word, choices)
    return f"Did you mean '{match}'?" if match else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def report(message: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # Most failures reach every rank. The launcher ends this one once its host's first has
        # spoken, so the message is printed here only if that one cannot.
        time.sleep(5)
    echo_error(f"error: {message}")


def ending_of(error: BaseException) -> tuple[int, str] | None:
    """The exit status and the message, unless it is a defect that needs its traceback."""
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return 2, f"{error.filename or 'cannot write'}: {error.strerror}. Make room, and try again."
    if isinstance(error, OSError) and error.filename:
        return 2, f"{error.filename}: {error.strerror}."
    if isinstance(error, KeyboardInterrupt):
        return 130, "it was interrupted."
    return (2, str(error)) if isinstance(error, UserError) else None


@contextmanager
def without_traceback() -> Iterator[None]:
    """Turns a user's mistake, or Ctrl-C, into a short message and an exit status.

    A defect keeps its traceback, but not the secrets in it.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # names and prompts may hold any character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if (ending := ending_of(error)) is None:
            echo_traceback(error)
            sys.exit(1)
        report(ending[1])
        sys.exit(ending[0])
