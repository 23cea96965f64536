"""Any-to-any samples: some conditions in random order, then the one target that bears the loss."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ds_train.data.records.parsing import parse_record, without_missing
from ds_train.data.samples import Sample, Visit
from ds_train.data.shards import RowFilter
from ds_train.errors import SkipSample
from ds_train.families.unified.data.answers import AnswerShape
from ds_train.families.unified.data.planning import (
    PlannedLatents,
    PlannedPatches,
    PlannedSegment,
    PlannedText,
    Sizers,
)
from ds_train.families.unified.data.segments import Gap
from ds_train.families.unified.modus.modalities.base import Annotation, Modality
from ds_train.families.unified.modus.recipe import ModusRecipe, ModusSource
from ds_train.families.unified.modus.recipe.registry import DETECT

# What a planned text holds, as its `option`.
LABEL, ORDER, ASKING, TELLING, VALUE = range(5)


class Lengths(NamedTuple):
    """An annotation's, in tokens and without markers."""

    asking: int
    telling: int
    size: tuple[int, int]
    """An image's width and height, or the length of its tokens and 0."""

    @classmethod
    def of(cls, modality: Modality, annotation: Annotation) -> Self:
        (value, words), encode = annotation, modality.vocabulary.encode
        texts = (modality.asking(words), modality.telling(words))
        asked, told = (len(encode(text)) if words else 0 for text in texts)
        value = encode(value) if isinstance(value, str) else value
        return cls(asked, told, (len(value), 0) if isinstance(value, np.ndarray) else value.size)


class Pick(NamedTuple):
    """One of a row's annotations."""

    modality: Modality
    number: int
    lengths: Lengths


def instruction(modality: Modality, kind: int) -> str:
    return f"[start {' '.join([modality.label] * (10 if kind == ORDER else 1))}]"


class TaskPlanner:
    """Makes a visit's random choices from its measures alone, so that its length is known."""

    def __init__(
        self, recipe: ModusRecipe, modalities: Mapping[str, Modality], sizers: Sizers
    ) -> None:
        self.recipe, self.modalities, self._sizers = recipe, modalities, sizers
        self._instruction_lengths = {
            (name, kind): len(modality.vocabulary.encode(instruction(modality, kind)))
            for name, modality in modalities.items()
            for kind in (LABEL, ORDER)
        }

    def measure(self, sample: Sample) -> list[int]:
        record, measures = record_of(sample), []
        for modality in self.modalities.values():
            measures.append(len(annotations := modality.annotations(sample, record)))
            for asked, told, size in (Lengths.of(modality, each) for each in annotations):
                measures += [asked, told, *size]
        return measures

    def recall(self, measures: Sequence[int]) -> dict[str, list[Lengths]]:
        found, at = {}, 0
        for name in self.modalities:
            starts = range(at + 1, at + 1 + 4 * measures[at], 4)
            rows = (measures[start : start + 4] for start in starts)
            found[name] = [Lengths(a, t, (width, height)) for a, t, width, height in rows]
            at = starts.stop
        return found

    def row_filter(self, source: ModusSource) -> RowFilter:
        """Keeps the rows for which `choose` succeeds."""
        target, least = self.modalities[str(source.target)], self._fewest_conditions()

        def keeps(measures: Sequence[int]) -> bool:
            held = self.recall(measures)
            given = sum(bool(held[name]) for name in self._conditions(source))
            return bool(held[target.name]) and given >= least

        return RowFilter(keeps, f"{target.name} (in '{target.column}') with {least} condition(s)")

    def choose(self, visit: Visit, rng: np.random.Generator) -> list[list[Pick]]:
        """Each condition's annotations, and last the target's."""
        held, tasks = self.recall(visit.measures), self.recipe.tasks
        target = self.modalities[visit.settings.target]
        if not held[target.name]:
            raise SkipSample(f"it has no {target.name} (in '{target.column}')")
        allowed = self._conditions(visit.settings)
        names = [name for name in allowed if held[name]]
        most = tasks.max_conditions or len(names)
        if len(names) < (least := self._fewest_conditions()):
            raise SkipSample(f"it has {len(names)} of the {least} condition(s) for {target.name}")
        count = rng.integers(least, min(most, len(names)), endpoint=True)
        # The largest of these keys are a weighted draw without replacement (Efraimidis, 2006).
        keys = rng.random(len(names)) ** [1 / allowed[name] for name in names]
        given = [self.modalities[names[n]] for n in rng.permutation(keys.argsort()[-count:])]

        def some(modality: Modality, at_most: int) -> list[Pick]:
            options = held[modality.name]
            taken = rng.permutation(len(options))[: 1 + int(rng.random() * at_most)].tolist()
            return [Pick(modality, number, options[number]) for number in taken]

        return [*(some(each, each.most_as_condition) for each in given), some(target, 1)]

    def plan(
        self, chosen: list[list[Pick]], rng: np.random.Generator
    ) -> list[tuple[Pick, PlannedSegment]]:
        *conditions, (target,) = chosen

        def is_kept(rate: float) -> bool:
            return not target.modality.drops_conditions or rng.random() >= rate

        planned: list[tuple[Pick, PlannedSegment]] = []
        for picks in conditions:
            has_phrase = picks[0].modality.is_grounding
            is_told = not has_phrase or rng.random() >= self.recipe.tasks.phrase_dropout
            planned += self.condition(picks, is_kept, is_told)
        words = self.instruction(target)
        if words and (target.modality.is_grounding or is_kept(self.recipe.dropout.text)):
            planned.append((target, words))
        if target.modality.is_image:
            return [*planned, (target, self._latents(target, is_target=True))]
        length = target.lengths.size[0]
        return [*planned, (target, PlannedText(0, VALUE, length + 2, AnswerShape(length + 1)))]

    def condition(
        self, picks: list[Pick], is_kept: Callable[[float], bool], is_told: bool = True
    ) -> Iterator[tuple[Pick, PlannedSegment]]:
        modality, dropout = picks[0].modality, self.recipe.dropout
        if self.recipe.tasks.condition_instructions and is_kept(dropout.text):
            yield picks[0], self._instruction(modality, LABEL)
        for pick in picks:
            _, told, size = pick.lengths
            if told and is_told and is_kept(dropout.text):
                yield pick, PlannedText(0, TELLING, told + 2)
            if not modality.is_image:
                if is_kept(dropout.text):
                    yield pick, PlannedText(0, VALUE, size[0] + 2)
                continue
            if modality.settings.latents:
                yield pick, self._latents(pick, False) if is_kept(dropout.latents) else Gap()
            if modality.settings.vit:
                grid = self._sizers.vit_condition.grid(size)
                patches = PlannedPatches("", grid, math.prod(grid) + 2)
                yield pick, patches if is_kept(dropout.vit) else Gap()

    def instruction(self, target: Pick) -> PlannedText | None:
        if target.modality.needs_words:
            return PlannedText(0, ASKING, target.lengths.asking + 2)
        if self.recipe.tasks.target_instructions:
            return self._instruction(target.modality, ORDER)
        return None

    def _instruction(self, modality: Modality, kind: int) -> PlannedText:
        return PlannedText(0, kind, self._instruction_lengths[modality.name, kind] + 2)

    def _conditions(self, source: ModusSource) -> dict[str, float]:
        """Those that may be given, each with its weight."""
        excluded = (self.modalities[str(source.target)].owner, DETECT)
        allowed = source.conditions or dict.fromkeys(self.modalities, 1.0)
        return {name: weight for name, weight in allowed.items() if name not in excluded}

    def _fewest_conditions(self) -> int:
        tasks = self.recipe.tasks
        return tasks.max_conditions if tasks.max_conditions and tasks.exact_conditions else 1

    def _latents(self, pick: Pick, is_target: bool) -> PlannedLatents:
        grid = self._sizers.latents.grid(pick.lengths.size)
        return PlannedLatents("", grid, math.prod(grid) + 2, is_target)


def record_of(sample: Sample) -> dict[str, Any]:
    return without_missing(parse_record(sample.files.get("json", b"{}")))
