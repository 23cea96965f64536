"""How an answer becomes supervised segments: token by token in BAGEL, by masking in LLaDA-o."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from ds_train.families.unified.data.segments import Mode, Text
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.recipe import TextSection
from ds_train.families.unified.recipe.llada_o import MaskedTextSection
from ds_train.objectives.masked_diffusion import sample_nonempty_mask

LEAST_RATE = 0.001
CHUNK_SIZES = (16, 512)
_LENGTH_POWERS = {"token": 0, "square": 0.5, "sample": 1}


class AnswerShape(NamedTuple):
    """Sampled while planning, so that budgets count every token."""

    length: int
    """After the start token. End tokens fill what the text does not."""
    chunks: int = 1
    copy_length: int = 0
    """Of a clean copy for later turns, with both its markers."""


class Answers(Protocol):
    mode: ClassVar[Mode]
    """Of text that is not scored."""

    @property
    def scored_mode(self) -> Mode: ...

    @property
    def copies(self) -> int:
        """Of each answer, that are scored."""

    def shape(self, length: int, turn: int, turns: int, rng: np.random.Generator) -> AnswerShape:
        """For an answer of `length` tokens with its end, which is number `turn` from 1."""

    def segments(
        self, ids: np.ndarray, shape: AnswerShape, rng: np.random.Generator
    ) -> list[Text]: ...


def _fitted(ids: np.ndarray, length: int, vocabulary: Vocabulary) -> np.ndarray:
    """With the start token."""
    filled = np.full(length + 1, vocabulary.end)
    filled[0], filled[1 : len(ids) + 1] = vocabulary.start, ids[:length]
    return filled


@dataclass(frozen=True)
class CausalAnswers:
    mode: ClassVar[Mode] = "causal"
    scored_mode: ClassVar[Mode] = "causal"
    copies: ClassVar[int] = 1
    settings: TextSection
    vocabulary: Vocabulary

    def shape(self, length: int, turn: int, turns: int, rng: np.random.Generator) -> AnswerShape:
        return AnswerShape(length)

    def segments(self, ids: np.ndarray, shape: AnswerShape, rng: np.random.Generator) -> list[Text]:
        fed, length = _fitted(ids, shape.length, self.vocabulary), shape.length
        weight = length**-0.5 if self.settings.reduction == "square" else 1.0
        return [Text(fed, "causal", np.arange(length), fed[1:], np.full(length, weight))]


@dataclass(frozen=True)
class MaskedAnswers:
    mode: ClassVar[Mode] = "full"
    settings: MaskedTextSection
    vocabulary: Vocabulary
    copies: int = 1
    """With 2, the other has the inverse mask."""

    @property
    def scored_mode(self) -> Mode:
        return "noise" if self.settings.layout == "sft" else "full"

    def shape(self, length: int, turn: int, turns: int, rng: np.random.Generator) -> AnswerShape:
        layout, chance = self.settings.layout, rng.random()
        assert self.settings.fill, "the recipe has been completed"
        clean_length, length = length + 1, length + -(length + 1) % self.settings.fill
        if layout == "sft":
            padding = int(rng.integers(length + 1)) if chance < (0.1 if turns > 1 else 0.15) else 0
            return AnswerShape(length + padding, copy_length=clean_length if turn < turns else 0)
        if layout == "ada_len" and chance < 0.1:
            return AnswerShape(length + int(rng.integers(1, length + 1)))
        if layout == "ada_len" and chance < 0.2 and length > 16:
            return AnswerShape(int(rng.integers(1, length)))
        if layout == "ada_len_split" and chance < 0.2:
            return _split_shape(length + 1, rng)
        return AnswerShape(length)

    def segments(self, ids: np.ndarray, shape: AnswerShape, rng: np.random.Generator) -> list[Text]:
        settings, clean = self.settings, _fitted(ids, shape.length, self.vocabulary)
        mask, rate = sample_nonempty_mask(shape.length, LEAST_RATE, settings.mask_last, rng)

        def noised(mask: np.ndarray, rate: float, mode: Mode) -> Iterator[Text]:
            masked = np.concatenate([[False], mask])
            noisy = np.where(masked, self.vocabulary.mask, clean)
            weight = self.weight(shape.length, rate) / self.copies
            for places in np.array_split(np.arange(len(clean)), shape.chunks):
                scored = np.flatnonzero(masked[places])
                labels, weights = clean[places[scored]], np.full(len(scored), weight)
                yield Text(noisy[places], mode, scored, labels, weights)

        # As noise that comes first, the inverse has the same context and positions, and is unseen.
        segments = [*noised(~mask, 1 - rate, "noise")] if self.copies > 1 else []
        segments += noised(mask, rate, self.scored_mode)
        if shape.copy_length:
            segments.append(Text(_fitted(ids, shape.copy_length - 1, self.vocabulary), "full"))
        return segments

    def weight(self, length: int, rate: float) -> float:
        reduction = self.settings.reduction
        return 1.0 if reduction == "none" else 1 / (rate * length ** _LENGTH_POWERS[reduction])


def _split_shape(needed: int, rng: np.random.Generator) -> AnswerShape:
    """Padded to a round total, start token included, and cut into a power of two of chunks."""
    power = 2 ** needed.bit_length()
    total = 3 * power // 4 if needed <= 3 * power // 4 else power
    fewest = 2 ** math.ceil(math.log2(max(total / CHUNK_SIZES[1], 1)))
    doubling = (fewest * 2**exponent for exponent in itertools.count())
    counts = np.array(list(itertools.takewhile(lambda n: total >= CHUNK_SIZES[0] * n, doubling)))
    chunks = rng.choice(counts, p=1 / counts / (1 / counts).sum()) if len(counts) else 1
    return AnswerShape(total - 1, int(chunks))
