"""All that ds_train prints passes through here, as names and captions come from anywhere.

Messages about a command's progress go through `logging`. Its results are echoed.
"""

import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ds_train.redaction import without_secrets

# Control codes but for the tab and the line feed, overrides of the text's direction, and the
# surrogates that stand for a file name's undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PACKAGE_LOGGER = logging.getLogger("ds_train")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], without_secrets(text))


def printable_line(text: str) -> str:
    """Stricter, for a line that holds a name: it cannot break the line, or hide a character."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in without_secrets(text))


def echo(text: str = "") -> None:
    print(printable(text), flush=True)  # noqa: T201


def echo_error(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)  # noqa: T201


def echo_traceback(error: BaseException) -> None:
    echo_error("".join(traceback.format_exception(error)).rstrip())


class _Handler(logging.Handler):
    """It looks the streams up for each message, as a progress bar takes their place."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            write = echo if record.levelno < logging.WARNING else echo_error
            write(printable_line(record.getMessage()))
        except BrokenPipeError:  # under pdsh, the only sign that the launcher has gone
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            os.kill(os.getpid(), signal.SIGTERM)


def log_to_terminal(is_first_rank: bool = True) -> None:
    """The other ranks would repeat the first one's messages, so they show only warnings."""
    _PACKAGE_LOGGER.handlers, _PACKAGE_LOGGER.propagate = [_Handler()], False
    _PACKAGE_LOGGER.setLevel(logging.INFO if is_first_rank else logging.WARNING)


@contextmanager
def logging_to_terminal() -> Iterator[None]:
    """For a call from Python, unless the program has set this package's logging itself."""
    before = _PACKAGE_LOGGER.handlers, _PACKAGE_LOGGER.propagate, _PACKAGE_LOGGER.level
    if not (_PACKAGE_LOGGER.handlers or _PACKAGE_LOGGER.level):
        log_to_terminal()
    try:
        yield
    finally:
        _PACKAGE_LOGGER.handlers, _PACKAGE_LOGGER.propagate, level = before
        _PACKAGE_LOGGER.setLevel(level)


@contextmanager
def only_warnings() -> Iterator[None]:
    level = _PACKAGE_LOGGER.level
    _PACKAGE_LOGGER.setLevel(logging.WARNING)
    try:
        yield
    finally:
        _PACKAGE_LOGGER.setLevel(level)
