"""From a prompt and its keys to what is given and what is wanted."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ds_train.errors import UserError
from ds_train.families.modus.offers import Offer
from ds_train.families.modus.recipe import ModusRecipe
from ds_train.families.modus.registry import RGB, TEXT, Slot
from ds_train.families.modus.tokens import ModusVocabulary
from ds_train.family import Prompt
from ds_train.prompts import prompt_picture


class Request(NamedTuple):
    given: list[tuple[Slot, Offer]]
    targets: list[Slot]
    words: str
    """The phrase, the category or the question."""


@dataclass(frozen=True)
class RequestReader:
    recipe: ModusRecipe
    vocabulary: ModusVocabulary

    def read(self, prompt: Prompt) -> Request | None:
        """None for a prompt without targets, which is served as BAGEL would serve it."""
        settings, slots = self.recipe.sample, self.recipe.slots()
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
        targets, text = [slots[name] for name in names], prompt.text.strip()
        if TEXT in names[:-1]:
            raise UserError(f"sample: '{TEXT}' answers the prompt, so it must be the last target.")
        given = [(slots[RGB], Offer(prompt.image))] if prompt.image else []
        given += [
            (slots[name], self._offer(slots[name], value)) for name, value in conditions.items()
        ]
        given.sort(
            key=lambda pair: pair[0].modality.kind != "image"
        )  # guidance drops the last text
        if worded := [slot for slot in targets if slot.needs_words or slot.name == TEXT]:
            if not text:
                raise UserError(
                    f"'{worded[0].name}' needs --prompt: what to look for, or to answer."
                )
        elif text:
            captions = [slot for slot in slots.values() if slot.modality.kind == "text"]
            captions.sort(key=lambda slot: (slot.name != "caption", slot.name == TEXT))
            given.append((captions[0], Offer(text)))
        if not given and names[0] != TEXT:
            taken = f" --prompt goes to '{worded[0].name}'." if worded else " Or give --prompt."
            raise UserError(
                f"'{names[0]}' needs an input: --image, or sample.conditions.caption.{taken}"
            )
        return Request(given, targets, text)

    def _offer(self, slot: Slot, value: str | tuple[float, ...]) -> Offer:
        key, layout = f"sample.conditions.{slot.name}", slot.modality.layout
        if slot.modality.kind != "codebook":
            if not isinstance(value, str):
                raise UserError(f"{key} should be a text or a picture's file, not a list.")
            return Offer(value if layout == "text" else prompt_picture(value, key))
        numbers, codes = np.array([] if isinstance(value, str) else value), self.vocabulary.codes
        if layout == "codes":
            ids = codes[slot.name]
            if len(numbers) != slot.modality.length or not np.isin(numbers, range(len(ids))).all():
                raise UserError(f"{key} should be {slot.modality.length} codes below {len(ids)}.")
            return Offer(ids[numbers.astype(np.int64)])
        width = 4 if layout == "grounding" else 5
        rows = numbers[: len(numbers) // width * width].reshape(-1, width)
        is_sound = (rows[:, :2] <= rows[:, 2:4]).all() and ((rows >= 0) & (rows <= 1000)).all()
        is_whole = not (rows % 1).any()
        has_classes = np.isin(rows[:, 4:], range(len(codes[slot.name]))).all()
        if not (0 < rows.size == len(numbers) and is_sound and is_whole and has_classes):
            rest = ", then its class" * (width - 4)
            raise UserError(
                f"{key} should list each box's x1, y1, x2, y2 in whole thousandths{rest}."
            )
        classes = codes[slot.name][rows[:, 4:].astype(np.int64)]
        return Offer(np.hstack([self.vocabulary.box_tokens(rows[:, :4] / 1000), classes]).ravel())
