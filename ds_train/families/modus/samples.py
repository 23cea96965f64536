"""Any-to-any samples: some conditions in random order, then the one target that bears the loss."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ds_train.data.samples import Sample, Visit
from ds_train.data.shards import RowFilter
from ds_train.errors import SkipSample
from ds_train.families.modus.offers import Offer, RowReader, asking, telling
from ds_train.families.modus.recipe import ModusHeldOut, ModusRecipe
from ds_train.families.modus.registry import DETECT, Slot
from ds_train.families.modus.tokens import ModusVocabulary
from ds_train.families.unified.data.answers import AnswerShape
from ds_train.families.unified.data.outline import Drawing, Piece, Sizers, View, Words
from ds_train.families.unified.data.segments import Gap
from ds_train.families.unified.recipe import PICTURE_COLUMNS

# What a piece of words holds, as its `option`.
LABEL, ORDER, ASKING, TELLING, VALUE = range(5)


class Measured(NamedTuple):
    """An offer's lengths in tokens, without markers."""

    asking: int
    telling: int
    size: tuple[int, int]
    """A picture's width and height, or the length of its tokens and 0."""


class Choice(NamedTuple):
    slot: Slot
    offer: int
    measured: Measured


def instruction(slot: Slot, kind: int) -> str:
    return f"[start {' '.join([slot.label] * (10 if kind == ORDER else 1))}]"


@dataclass(frozen=True)
class RowMeasurer:
    """Measures do not depend on the target, so the sources over one table share them."""

    recipe: ModusRecipe
    vocabulary: ModusVocabulary
    reader: RowReader
    slots: Sequence[Slot]

    @property
    def picture_columns(self) -> tuple[str, ...]:
        own = (slot.column for slot in self.slots if slot.modality.layout == "picture")
        return (*PICTURE_COLUMNS, *own)

    def measure_key(self) -> str:
        model = self.recipe.model.model_dump(include={"modalities", "coordinate_bins"})
        return json.dumps(["modus 1", self.vocabulary.fingerprint, model, self.reader.max_pixels])

    def measure(self, sample: Sample) -> Sequence[int]:
        measures = []
        for slot, offers in zip(self.slots, self.reader.offers(sample, self.slots), strict=True):
            measures.append(len(offers))
            for asked, told, size in (self.measured(slot, offer) for offer in offers):
                measures += [asked, told, *size]
        return measures

    def measured(self, slot: Slot, offer: Offer) -> Measured:
        value, words = offer
        texts = (asking(slot, words), telling(slot, words))
        asked, told = (len(self.vocabulary.encode(text)) if words else 0 for text in texts)
        if isinstance(value, str):
            value = self.vocabulary.encode(value)
        return Measured(
            asked, told, (len(value), 0) if isinstance(value, np.ndarray) else value.size
        )

    def recall(self, measures: Sequence[int]) -> dict[str, list[Measured]]:
        found, at = {}, 0
        for slot in self.slots:
            starts = range(at + 1, at + 1 + 4 * measures[at], 4)
            rows = (measures[start : start + 4] for start in starts)
            found[slot.name] = [Measured(a, t, (width, height)) for a, t, width, height in rows]
            at = starts.stop
        return found


class Composer:
    """Makes a visit's draws from its measures alone, so that planning knows its length."""

    def __init__(self, measurer: RowMeasurer, sizers: Sizers) -> None:
        self.recipe, self._measurer, self._sizers = measurer.recipe, measurer, sizers
        self._slots = {slot.name: slot for slot in measurer.slots}
        self._lengths = {
            (slot.name, kind): len(measurer.vocabulary.encode(instruction(slot, kind)))
            for slot in measurer.slots
            for kind in (LABEL, ORDER)
        }

    def row_filter(self, source: ModusHeldOut) -> RowFilter:
        """Keeps the rows for which `choose` succeeds."""
        target, least = self._slots[str(source.target)], self._fewest_conditions()

        def keeps(measures: Sequence[int]) -> bool:
            offered = self._measurer.recall(measures)
            given = sum(bool(offered[name]) for name in self._conditions(source))
            return bool(offered[target.name]) and given >= least

        return RowFilter(keeps, f"{target.name} (in '{target.column}') with {least} condition(s)")

    def choose(self, visit: Visit, rng: np.random.Generator) -> list[list[Choice]]:
        """Each condition's offers, and last the target's."""
        offered, tasks = self._measurer.recall(visit.measures), self.recipe.tasks
        target = self._slots[visit.settings.target]
        if not offered[target.name]:
            raise SkipSample(f"it has no {target.name} (in '{target.column}')")
        allowed = self._conditions(visit.settings)
        names = [name for name in allowed if offered[name]]
        most = tasks.max_conditions or len(names)
        if len(names) < (least := self._fewest_conditions()):
            raise SkipSample(f"it has {len(names)} of the {least} condition(s) for {target.name}")
        count = rng.integers(least, min(most, len(names)), endpoint=True)
        # The largest of these keys are a weighted draw without replacement (Efraimidis, 2006).
        keys = rng.random(len(names)) ** [1 / allowed[name] for name in names]
        given = [self._slots[names[n]] for n in rng.permutation(keys.argsort()[-count:])]

        def some(slot: Slot, at_most: int) -> list[Choice]:
            options = offered[slot.name]
            taken = rng.permutation(len(options))[: 1 + int(rng.random() * at_most)].tolist()
            return [Choice(slot, option, options[option]) for option in taken]

        return [some(s, 2 if s.modality.layout == "masks" else 1) for s in given] + [
            some(target, 1)
        ]

    def outline(
        self, chosen: list[list[Choice]], rng: np.random.Generator
    ) -> list[tuple[Choice, Piece]]:
        *conditions, (target,) = chosen
        layout = target.slot.modality.layout
        may_drop = layout not in ("text", "detections") and target.slot.name != DETECT

        def is_kept(rate: float) -> bool:
            return not may_drop or rng.random() >= rate

        pieces: list[tuple[Choice, Piece]] = []
        for choices in conditions:
            is_box = choices[0].slot.modality.layout == "grounding"
            is_told = not is_box or rng.random() >= self.recipe.tasks.phrase_dropout
            pieces += self.condition(choices, is_kept, is_told)
        words = self.instruction(target)
        if words and (layout == "grounding" or is_kept(self.recipe.dropout.text)):
            pieces.append((target, words))
        if target.slot.modality.kind == "image":
            return [*pieces, (target, self._latents(target, is_target=True))]
        length = target.measured.size[0]
        return [*pieces, (target, Words(0, VALUE, length + 2, AnswerShape(length + 1)))]

    def condition(
        self, choices: list[Choice], is_kept: Callable[[float], bool], is_told: bool = True
    ) -> Iterator[tuple[Choice, Piece]]:
        slot, dropout = choices[0].slot, self.recipe.dropout
        if self.recipe.tasks.condition_instructions and is_kept(dropout.text):
            yield choices[0], Words(0, LABEL, self._lengths[slot.name, LABEL] + 2)
        for choice in choices:
            _, told, size = choice.measured
            if told and is_told and is_kept(dropout.text):
                yield choice, Words(0, TELLING, told + 2)
            if slot.modality.kind != "image":
                if is_kept(dropout.text):
                    yield choice, Words(0, VALUE, size[0] + 2)
                continue
            if slot.modality.latents:
                yield choice, self._latents(choice, False) if is_kept(dropout.latents) else Gap()
            if slot.modality.vit:
                grid = self._sizers.vit_condition.grid(size)
                yield choice, View("", grid, math.prod(grid) + 2) if is_kept(dropout.vit) else Gap()

    def instruction(self, target: Choice) -> Words | None:
        if target.slot.needs_words:
            return Words(0, ASKING, target.measured.asking + 2)
        if self.recipe.tasks.target_instructions:
            return Words(0, ORDER, self._lengths[target.slot.name, ORDER] + 2)
        return None

    def _conditions(self, source: ModusHeldOut) -> dict[str, float]:
        """Those that may be given, each with its weight."""
        excluded = (self._slots[str(source.target)].owner, DETECT)
        allowed = source.conditions or dict.fromkeys(self._slots, 1.0)
        return {name: weight for name, weight in allowed.items() if name not in excluded}

    def _fewest_conditions(self) -> int:
        tasks = self.recipe.tasks
        return tasks.max_conditions if tasks.max_conditions and tasks.exact_conditions else 1

    def _latents(self, choice: Choice, is_target: bool) -> Drawing:
        grid = self._sizers.latents.grid(choice.measured.size)
        return Drawing("", grid, math.prod(grid) + 2, is_target)
