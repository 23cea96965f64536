"""From samples or typed prompts to what will be generated, each with its seed."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ds_train.data.preferences import is_pair, sides
from ds_train.data.samples import Sample, Skipped, Visit
from ds_train.errors import SkipSample, UserError
from ds_train.family import Family
from ds_train.generation.prompts import Case, Prompt

Prepare = Callable[[Case], Case]
"""Completes a case, or raises `SkipSample`."""


class Job(NamedTuple):
    """One output to generate."""

    position: int
    """Among all of them, as if nothing were skipped."""
    case: Case
    visit: Visit | None


def skipped(given: Visit | Prompt, reason: SkipSample) -> Skipped:
    if isinstance(given, Prompt):
        return Skipped("the prompts", given.text, str(reason))
    return Skipped.of(given._replace(is_filtered=False), reason)


def check_prompt(family: Family[Any], prompt: Prompt) -> None:
    if not family.is_batched and (prompt.more_images or len(prompt.messages) > 2):
        raise UserError(f"the family {family.recipe.family} takes one image, and no history.")
    family.check_prompt(prompt)


def read_case(family: Family[Any], given: Visit | Prompt, prepare: Prepare | None = None) -> Case:
    """May raise `SkipSample`."""
    if isinstance(given, Visit) and not given.is_readable:
        raise SkipSample(given.problem)
    case = family.case(_read(family, given)) if isinstance(given, Visit) else Case(given)
    case = prepare(case) if prepare else case
    try:
        check_prompt(family, case.prompt)
    except UserError as error:
        raise SkipSample(str(error).removesuffix(".")) from None
    return case


def _read(family: Family[Any], visit: Visit) -> Sample:
    """A preference pair stands for its chosen side."""
    sample = visit.read()
    return sides(sample, family.recipe.data.max_pixels)[0] if is_pair(sample) else sample


def plan_jobs(
    family: Family[Any],
    inputs: Iterable[Visit | Prompt],
    on_skip: Callable[[Skipped], None],
    count: int = 1,
    prepare: Prepare | None = None,
    seed: int | None = None,
) -> Iterator[Job]:
    """`count` for each input.

    A prompt takes `seed`, by default the recipe's, wherever it stands. Only its repeats take the
    seeds after that, as they would otherwise give one output again and again.
    """
    repeats, first_seed = Counter[bytes](), family.recipe.sample.seed if seed is None else seed
    for first, given in zip(itertools.count(0, count), inputs):
        visit = given if isinstance(given, Visit) else None
        try:
            case = read_case(family, given, prepare)
        except SkipSample as reason:
            on_skip(skipped(given, reason))
            continue
        prompt, digest = case.prompt, _digest(case.prompt)
        own = first_seed + repeats[digest] if prompt.seed is None else prompt.seed
        repeats[digest] += count
        for n in range(count):
            yield Job(first + n, replace(case, prompt=replace(prompt, seed=own + n)), visit)


def _digest(prompt: Prompt) -> bytes:
    entry = prompt.entry.visit.entropy if isinstance(prompt.entry, Sample) else prompt.entry
    digest = hashlib.sha256(ascii((prompt.conversation(), entry)).encode())
    for image in prompt.images:
        digest.update(image.tobytes())
    return digest.digest()
