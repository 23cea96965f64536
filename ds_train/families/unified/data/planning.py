"""A visit's random choices that decide its length: wordings, edit steps, dropout and padding.

They need only the cached measures, so planning knows each sample's tokens exactly. Only a caption
whose tags are shuffled or dropped counts as it is stored.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ds_train.data.augmentation.captions import dropout_rate
from ds_train.data.samples import Visit
from ds_train.errors import FilteredOut
from ds_train.families.unified.data.answers import Answers, AnswerShape
from ds_train.families.unified.data.documents import Entry, Role, Task, from_measures
from ds_train.families.unified.data.segments import Gap, Grid, Mode
from ds_train.families.unified.data.sizing import Sizer
from ds_train.families.unified.recipe import UnifiedRecipe


class PlannedText(NamedTuple):
    entry: int
    option: int
    tokens: int
    answer: AnswerShape | None = None


class PlannedPatches(NamedTuple):
    """An image for the ViT."""

    field: str
    grid: Grid
    tokens: int


class PlannedLatents(NamedTuple):
    """An image as latents."""

    field: str
    grid: Grid
    tokens: int
    is_target: bool


PlannedSegment = PlannedText | PlannedPatches | PlannedLatents | Gap


class Sizers(NamedTuple):
    latents: Sizer
    vit: Sizer
    vit_condition: Sizer


class SampleSize(NamedTuple):
    """What decides the work of a sample."""

    tokens: int
    pairs: int
    """Of a token and one that it sees."""
    outputs: int
    patches: int
    patch_pairs: int
    images: int


def size_of(planned: Sequence[PlannedSegment], answers: Answers) -> SampleSize:
    pairs = shared = 0
    for each in planned:
        for length, mode in _segments_of(each, answers):
            pairs += length * shared + own_pairs(length, mode)
            shared += length * (mode != "noise")
    views = [math.prod(each.grid) for each in planned if isinstance(each, PlannedPatches)]
    return SampleSize(
        count_tokens(planned),
        pairs,
        outputs=sum(p.answer.length for p in planned if isinstance(p, PlannedText) and p.answer),
        patches=sum(views),
        patch_pairs=sum(area**2 for area in views),
        images=len(views) + sum(isinstance(each, PlannedLatents) for each in planned),
    )


def own_pairs(length: int, mode: Mode) -> int:
    """Within a segment."""
    return length * (length + 1) // 2 if mode == "causal" else length**2


def _segments_of(each: PlannedSegment, answers: Answers) -> list[tuple[int, Mode]]:
    if isinstance(each, Gap):
        return []
    if not isinstance(each, PlannedText):
        return [(each.tokens, "noise" if is_scored(each) else "full")]
    if each.answer is None:
        return [(each.tokens, answers.mode)]
    length, count, copy_length = each.answer
    chunks = [((length + count - n) // count, answers.scored_mode) for n in range(count)]
    inverse: list[tuple[int, Mode]] = [(length + 1, "noise")] * (answers.copies - 1)
    return [*inverse, *chunks, (copy_length, "full")]


def count_tokens(planned: Sequence[PlannedSegment]) -> int:
    return sum(each.tokens for each in planned if not isinstance(each, Gap))


def is_scored(each: PlannedSegment) -> bool:
    if isinstance(each, PlannedText):
        return each.answer is not None
    return isinstance(each, PlannedLatents) and each.is_target


@dataclass(frozen=True)
class SamplePlanner:
    recipe: UnifiedRecipe
    answers: Answers
    sizers: Sizers
    has_class_token: bool

    def plan(self, visit: Visit, rng: np.random.Generator) -> list[PlannedSegment]:
        task, entries = visit.measures[0], dict(enumerate(from_measures(visit.measures)))
        if task == Task.EDIT:
            entries = _some_steps(entries, rng)
        return self._fitted(list(self._segments(visit, entries, task == Task.ANSWER, rng)))

    def _segments(
        self,
        visit: Visit,
        entries: dict[int, Entry[int]],
        is_conversation: bool,
        rng: np.random.Generator,
    ) -> Iterator[PlannedSegment]:
        fields, dropout = list(visit.members), self.recipe.dropout
        shown = {
            n: self._shown(entry, rng) for n, entry in entries.items() if not entry.role.is_text
        }
        num_images = sum(map(len, shown.values())) if is_conversation else 1
        last = max(entries)
        turns = [number for number, entry in entries.items() if entry.role == Role.ANSWER]

        def is_kept(rate: float) -> bool:
            return is_conversation or rng.random() >= rate

        def sized(place: int, sizer: Sizer, markers: int = 2) -> tuple[str, Grid, int]:
            member = visit.members[fields[place]]
            grid = sizer.grid((member.width, member.height), num_images, visit.settings.upscale)
            return fields[place], grid, math.prod(grid) + markers

        has_prompt = True
        for number, (role, options) in entries.items():
            if role == Role.ANSWER and not has_prompt:
                continue  # a plan goes with its prompt, as guidance leaves out both
            if role == Role.ANSWER:
                shape = self.answers.shape(options[0] + 1, turns.index(number) + 1, len(turns), rng)
                tokens = self.answers.copies * (1 + shape.length) + shape.copy_length
                yield PlannedText(number, 0, tokens, shape)
            elif role.is_text:
                option = int(rng.random() * len(options))
                if has_prompt := role == Role.SYSTEM or is_kept(dropout_rate(visit, dropout.text)):
                    yield PlannedText(number, option, options[option] + 2)
            elif role in (Role.SEEN, Role.VIDEO):
                yield from (
                    PlannedPatches(*sized(place, self.sizers.vit)) for place in shown[number]
                )
            else:
                latents = sized(options[0], self.sizers.latents, 2 + self.has_class_token)
                if role == Role.DRAWN:
                    yield PlannedLatents(*latents, is_target=True)
                if number != last:
                    yield (
                        PlannedLatents(*latents, is_target=False)
                        if is_kept(dropout.latents)
                        else Gap()
                    )
                if number != last and self.recipe.model.understanding:
                    view = PlannedPatches(*sized(options[0], self.sizers.vit_condition))
                    yield view if is_kept(dropout.vit) else Gap()

    def _shown(self, entry: Entry[int], rng: np.random.Generator) -> Sequence[int]:
        """Of a video: a frame from each of some equal intervals."""
        if entry.role != Role.VIDEO:
            return entry.options
        wanted = int(rng.integers(*self.recipe.images.video_frames, endpoint=True))
        count = min(wanted, len(entry.options))
        return [int(rng.choice(stretch)) for stretch in np.array_split(entry.options, count)]

    def _fitted(self, planned: list[PlannedSegment]) -> list[PlannedSegment]:
        """Within the limit, and ending with something to learn."""
        limit, total = self.recipe.chat.max_tokens, count_tokens(planned)
        if total > limit and self.recipe.chat.too_long == "skip":
            raise FilteredOut(f"its {total:,} tokens exceed chat.max_tokens ({limit:,})")
        while planned and (total > limit or not is_scored(planned[-1])):
            total -= count_tokens([last := planned.pop()])
            room = (limit - total) // self.answers.copies - 1
            if isinstance(last, PlannedText) and last.answer and room > 0:
                shape = AnswerShape(min(last.answer.length, room))
                tokens = self.answers.copies * (1 + shape.length)
                return [*planned, last._replace(tokens=tokens, answer=shape)]
        if not planned:
            raise FilteredOut(f"nothing of it can be learnt within chat.max_tokens ({limit:,})")
        return planned


def _some_steps(chain: dict[int, Entry[int]], rng: np.random.Generator) -> dict[int, Entry[int]]:
    """One or two steps from any of its images. Half of the pairs become one instruction."""
    images = [number for number, entry in chain.items() if not entry.role.is_text]
    start = int(rng.integers(len(images) - 1))
    first, *drawn = images[start : start + 2 + int(rng.integers(2))]
    kept = [number for image in drawn for number in (image - 1, image)]
    if len(drawn) == 2 and rng.random() < 0.5:
        kept = [drawn[0] + 1, drawn[1]]
    return {first: chain[first]._replace(role=Role.GIVEN)} | {n: chain[n] for n in kept}
