"""All that ds_train prints passes through here, as names and captions come from anywhere."""

import re
import sys
import traceback

from ds_train.redaction import without_secrets

# Control codes but for the tab and the line feed, overrides of the text's direction, and the
# surrogates that stand for a file name's undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], without_secrets(text))


def printable_line(text: str) -> str:
    """Stricter, for a line that holds a name: it cannot break the line, or hide a character."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in without_secrets(text))


def say(text: str = "") -> None:
    print(printable(text), flush=True)  # noqa: T201


def say_error(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)  # noqa: T201


def say_traceback(error: BaseException) -> None:
    say_error("".join(traceback.format_exception(error)).rstrip())
