"""From a prompt and its keys to what is given and what is wanted."""

from collections.abc import Mapping
from typing import NamedTuple

from ds_train.errors import UserError
from ds_train.families.unified.modus.modalities.base import Annotation, Modality
from ds_train.families.unified.modus.modalities.plain import TextModality
from ds_train.families.unified.modus.recipe import ModusSample
from ds_train.families.unified.modus.recipe.registry import RGB, TEXT
from ds_train.family import Prompt


class Request(NamedTuple):
    given: list[tuple[Modality, Annotation]]
    targets: list[Modality]
    words: str
    """The phrase, the category or the question."""


def read_request(
    prompt: Prompt, settings: ModusSample, modalities: Mapping[str, Modality]
) -> Request | None:
    """None for a prompt without targets, which is served as BAGEL would serve it."""
    own = prompt.entry
    names = getattr(own, "targets", None) or settings.targets
    conditions = getattr(own, "conditions", None) or settings.conditions
    task = own.task if own else "auto"
    if task != "auto" and not getattr(own, "targets", None):
        return None
    if not names:
        if conditions:
            raise UserError("sample: conditions need something to generate. Give --target.")
        return None
    if (task, settings.task) != ("auto", "auto"):
        raise UserError("sample: a prompt has both a task and targets. Drop one.")
    targets, text = [modalities[name] for name in names], prompt.text.strip()
    if TEXT in names[:-1]:
        raise UserError(f"sample: '{TEXT}' answers the prompt, so it must be the last target.")
    given = [(modalities[RGB], Annotation(prompt.image))] if prompt.image else []
    for name, value in conditions.items():
        given.append((modalities[name], modalities[name].parse(value, f"sample.conditions.{name}")))
    given.sort(key=lambda pair: not pair[0].is_image)  # guidance drops the last text
    if worded := [each for each in targets if each.needs_words or each.name == TEXT]:
        if not text:
            raise UserError(f"'{worded[0].name}' needs --prompt: what to look for, or to answer.")
    elif text:
        captions = [each for each in modalities.values() if isinstance(each, TextModality)]
        captions.sort(key=lambda each: (each.name != "caption", each.name == TEXT))
        given.append((captions[0], Annotation(text)))
    if not given and names[0] != TEXT:
        taken = f" --prompt goes to '{worded[0].name}'." if worded else " Or give --prompt."
        raise UserError(
            f"'{names[0]}' needs an input: --image, or sample.conditions.caption.{taken}"
        )
    return Request(given, targets, text)
