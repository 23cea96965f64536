"""A visit's draws that decide its length: wordings, edit steps, dropout and padding.

They need only the cached measures, so planning knows each sample's tokens exactly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ds_train.data.samples import Visit
from ds_train.errors import FilteredOut
from ds_train.families.unified.data.answers import Answers, AnswerShape
from ds_train.families.unified.data.documents import Entry, Role, Task, from_measures
from ds_train.families.unified.data.segments import Gap, Grid, Mode
from ds_train.families.unified.data.sizing import Sizer
from ds_train.families.unified.recipe import UnifiedRecipe


class Words(NamedTuple):
    entry: int
    option: int
    tokens: int
    answer: AnswerShape | None = None


class View(NamedTuple):
    """A picture for the ViT."""

    field: str
    grid: Grid
    tokens: int


class Drawing(NamedTuple):
    """A picture as latents."""

    field: str
    grid: Grid
    tokens: int
    is_target: bool


Piece = Words | View | Drawing | Gap


class Sizers(NamedTuple):
    latents: Sizer
    vit: Sizer
    vit_condition: Sizer


class Load(NamedTuple):
    """What decides the work of a sample."""

    tokens: int
    pairs: int
    """Of a token and one that it sees."""
    outputs: int
    patches: int
    patch_pairs: int
    pictures: int


def load_of(pieces: Sequence[Piece], answers: Answers) -> Load:
    pairs = shared = 0
    for piece in pieces:
        for length, mode in _segments_of(piece, answers):
            pairs += length * shared + own_pairs(length, mode)
            shared += length * (mode != "noise")
    views = [math.prod(piece.grid) for piece in pieces if isinstance(piece, View)]
    return Load(
        count_tokens(pieces),
        pairs,
        outputs=sum(p.answer.length for p in pieces if isinstance(p, Words) and p.answer),
        patches=sum(views),
        patch_pairs=sum(area**2 for area in views),
        pictures=len(views) + sum(isinstance(piece, Drawing) for piece in pieces),
    )


def own_pairs(length: int, mode: Mode) -> int:
    """Within a segment."""
    return length * (length + 1) // 2 if mode == "causal" else length**2


def _segments_of(piece: Piece, answers: Answers) -> list[tuple[int, Mode]]:
    if isinstance(piece, Gap):
        return []
    if not isinstance(piece, Words):
        return [(piece.tokens, "noise" if is_scored(piece) else "full")]
    if piece.answer is None:
        return [(piece.tokens, answers.mode)]
    length, count, copy_length = piece.answer
    chunks = [((length + count - n) // count, answers.scored_mode) for n in range(count)]
    return [*chunks, (copy_length, "full")]


def count_tokens(pieces: Sequence[Piece]) -> int:
    return sum(piece.tokens for piece in pieces if not isinstance(piece, Gap))


def is_scored(piece: Piece) -> bool:
    if isinstance(piece, Words):
        return piece.answer is not None
    return isinstance(piece, Drawing) and piece.is_target


@dataclass(frozen=True)
class Outliner:
    recipe: UnifiedRecipe
    answers: Answers
    sizers: Sizers
    has_class_token: bool

    def outline(self, visit: Visit, rng: np.random.Generator) -> list[Piece]:
        task, entries = visit.measures[0], dict(enumerate(from_measures(visit.measures)))
        if task == Task.EDIT:
            entries = _some_steps(entries, rng)
        return self._fitted(list(self._pieces(visit, entries, task == Task.ANSWER, rng)))

    def _pieces(
        self,
        visit: Visit,
        entries: dict[int, Entry[int]],
        is_conversation: bool,
        rng: np.random.Generator,
    ) -> Iterator[Piece]:
        fields, dropout = list(visit.members), self.recipe.dropout
        shown = {
            n: self._shown(entry, rng) for n, entry in entries.items() if not entry.role.is_text
        }
        num_pictures = sum(map(len, shown.values())) if is_conversation else 1
        last = max(entries)
        turns = [number for number, entry in entries.items() if entry.role == Role.ANSWER]

        def is_kept(rate: float) -> bool:
            return is_conversation or rng.random() >= rate

        def sized(place: int, sizer: Sizer, markers: int = 2) -> tuple[str, Grid, int]:
            member = visit.members[fields[place]]
            grid = sizer.grid((member.width, member.height), num_pictures)
            return fields[place], grid, math.prod(grid) + markers

        for number, (role, options) in entries.items():
            if role == Role.ANSWER:
                shape = self.answers.shape(options[0] + 1, turns.index(number) + 1, len(turns), rng)
                yield Words(number, 0, 1 + shape.length + shape.copy_length, shape)
            elif role.is_text:
                option = int(rng.random() * len(options))
                if is_kept(dropout.text):
                    yield Words(number, option, options[option] + 2)
            elif role in (Role.SEEN, Role.VIDEO):
                yield from (View(*sized(place, self.sizers.vit)) for place in shown[number])
            else:
                latents = sized(options[0], self.sizers.latents, 2 + self.has_class_token)
                if role == Role.DRAWN:
                    yield Drawing(*latents, is_target=True)
                if number != last:
                    yield Drawing(*latents, is_target=False) if is_kept(dropout.latents) else Gap()
                if number != last and self.recipe.model.understanding:
                    view = View(*sized(options[0], self.sizers.vit_condition))
                    yield view if is_kept(dropout.vit) else Gap()

    def _shown(self, entry: Entry[int], rng: np.random.Generator) -> Sequence[int]:
        """Of a video: a frame from each of some equal stretches."""
        if entry.role != Role.VIDEO:
            return entry.options
        wanted = int(rng.integers(*self.recipe.images.video_frames, endpoint=True))
        count = min(wanted, len(entry.options))
        return [int(rng.choice(stretch)) for stretch in np.array_split(entry.options, count)]

    def _fitted(self, pieces: list[Piece]) -> list[Piece]:
        """Within the limit, and ending with something to learn."""
        limit, total = self.recipe.chat.max_tokens, count_tokens(pieces)
        if total > limit and self.recipe.chat.too_long == "skip":
            raise FilteredOut(f"its {total:,} tokens exceed chat.max_tokens ({limit:,})")
        while pieces and (total > limit or not is_scored(pieces[-1])):
            total -= count_tokens([last := pieces.pop()])
            if isinstance(last, Words) and last.answer and (room := limit - total - 1) > 0:
                length = min(last.answer.length, room)
                return [*pieces, last._replace(tokens=1 + length, answer=AnswerShape(length))]
        if not pieces:
            raise FilteredOut(f"nothing of it can be learnt within chat.max_tokens ({limit:,})")
        return pieces


def _some_steps(chain: dict[int, Entry[int]], rng: np.random.Generator) -> dict[int, Entry[int]]:
    """One or two steps from any of its pictures. Half of the pairs become one instruction."""
    pictures = [number for number, entry in chain.items() if not entry.role.is_text]
    start = int(rng.integers(len(pictures) - 1))
    first, *drawn = pictures[start : start + 2 + int(rng.integers(2))]
    kept = [number for picture in drawn for number in (picture - 1, picture)]
    if len(drawn) == 2 and rng.random() < 0.5:
        kept = [drawn[0] + 1, drawn[1]]
    return {first: chain[first]._replace(role=Role.GIVEN)} | {n: chain[n] for n in kept}
