"""When a written answer counts as correct."""

import re
import string
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

from ds_train.errors import SkipSample

# After a digit or a bracket, a hyphen is a subtraction or a range.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\u2212])?[$€£]?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?:/(?P<divisor>0*[1-9][0-9]*))?"
)
_MARKED = re.compile(r"####\s*(\W{0,2}[0-9](?![0-9]*\. [A-Z]).*)")  # and no heading in Markdown
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([0-9]+)\}\{([0-9]+)\}")
_ALONE = re.compile(r"\W*([A-Za-z])\W*")
_STATED = re.compile(
    r"(?i:answer|option|choice)(?:\s+is)?[\s:*]*[(\[]?([A-Z])(?![\w'])(?<![AI](?= [a-z]))"
)
_OPENING = re.compile(r"\W*([A-Z])(?:[):\n]|\.(?![A-Z]\.))")


def normalized(text: str) -> str:
    """Without the differences of case, spacing and the closing punctuation."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).rstrip(".!。 ")


def is_exact(prediction: str, reference: str) -> bool:
    expected = normalized(reference)
    return normalized(prediction) == expected if expected else prediction == reference


def final_number(text: str) -> Decimal | None:
    """The one after GSM8K's `####`, or else the one in the last `\\boxed{}`, or else the last."""
    marked, boxed = "".join(_MARKED.findall(text)[:1]), "".join(_BOXED.findall(text)[-1:])
    for place, which in ((marked, 0), (boxed, -1), (text, -1)):
        plain = _LATEX_FRACTION.sub(r"\1/\2", place).replace("{,}", ",")
        if found := [*_NUMBER.finditer(plain)]:
            minus, digits, divisor = found[which].groups()
            value = Decimal(("-" if minus else "") + digits.replace(",", ""))
            return value / Decimal(divisor) if divisor else value
    return None


def has_the_number(prediction: str, reference: str) -> bool:
    if (expected := final_number(reference)) is None:
        raise SkipSample("its answer holds no number")
    return final_number(prediction) == expected


def chosen_option(text: str, options: Sequence[str]) -> int | None:
    """By its letter, or by its text. Without `options`, any letter may be one."""
    letters = string.ascii_uppercase[: len(options) or None]
    if (match := _ALONE.fullmatch(text)) and match[1].upper() in letters:
        return letters.index(match[1].upper())
    if same := [n for n, option in enumerate(options) if is_exact(text, option)]:
        return same[0]
    named = [*reversed(_STATED.findall(text)), *(m[1] for m in [_OPENING.match(text)] if m)]
    return next((letters.index(letter) for letter in named if letter in letters), None)


def has_the_option(prediction: str, reference: str, options: Sequence[str]) -> bool:
    expected = chosen_option(reference, options)
    if re.fullmatch("[0-9]{1,2}", reference.strip()) and int(reference) < len(options):
        if expected not in (None, int(reference)):
            raise SkipSample(f"its answer, {reference}, is one option's text and another's index")
        expected = int(reference)
    if expected is None:
        raise SkipSample("its answer is not an option's letter, text, or index from 0")
    return chosen_option(prediction, options) == expected
