"""Masked diffusion (Nie et al., 2025) and its block-wise form (Arriola et al., 2025).

Some of an answer's tokens are masked, and the model is scored on those. Under block diffusion, a
noisy block sees itself and the clean blocks before it, so one pass trains every block, and
any number of noisy copies share the clean one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ds_train.nn.attention.patterns import Segments, Visibility
from ds_train.nn.decoder import Pack, joined


class NoisyCopy(NamedTuple):
    ids: np.ndarray  # [length], as the model gets them
    scored: np.ndarray  # [length], bool


class Noised(NamedTuple):
    ids: np.ndarray  # [length], clean
    masked: np.ndarray  # [length], bool
    prompt_length: int
    """Nothing before it can be masked."""
    complement: np.ndarray | None = None
    """The mask of a second copy."""
    edited: NoisyCopy | None = None
    block_size: int | None = None
    """In place of the usual one."""


def sample_mask(
    maskable: np.ndarray, noise: tuple[float, float], rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """A mask and its rate: one rate for the sample, then a coin for each token."""
    rate = rng.uniform(*noise)
    return maskable & (rng.random(len(maskable)) < rate), rate


def sample_edited(
    ids: np.ndarray,
    maskable: np.ndarray,
    replaced: tuple[float, float],
    mask_id: int,
    vocabulary: int,
    rng: np.random.Generator,
) -> NoisyCopy:
    """LLaDA2.1's token-to-token stream: a draft with wrong tokens, scored wherever it has no mask.

    Half of the drafts have no masks, as a block has none in its last passes. Half of the wrong
    tokens are the answer's own, since a model's mistakes are plausible, and random tokens are not.
    """
    masked, _ = sample_mask(maskable, (0, 1 if rng.random() < 0.5 else 0), rng)
    is_replaced, _ = sample_mask(maskable & ~masked, replaced, rng)
    others = rng.integers(vocabulary - 1, size=len(ids))
    others += others >= mask_id
    own = rng.choice(np.unique(ids[maskable]), len(ids))
    draft = np.where(is_replaced, np.where(rng.random(len(ids)) < 0.5, own, others), ids)
    return NoisyCopy(np.where(masked, mask_id, draft), maskable & ~masked)


def sample_nonempty_mask(
    length: int, least_rate: float, masks_last: bool, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """A mask and its rate, both drawn again for as long as nothing is masked."""
    while True:
        rate = rng.uniform(least_rate, 1)
        masked = rng.random(length) < rate
        masked[-1] |= masks_last
        if masked.any():
            return masked, rate


@dataclass(frozen=True)
class Diffusion:
    mask_id: int
    block_size: int | None
    """With None, every token of the noisy sequence sees every other, and there is no clean copy."""
    shift: int = 0
    """With 1, a position predicts the next token, as in the causal model that it started from."""

    def with_blocks_of(self, size: int | None) -> "Diffusion":
        return replace(self, block_size=size) if size else self

    def copies(self, sample: Noised) -> list[NoisyCopy]:
        masks = [mask for mask in (sample.masked, sample.complement) if mask is not None]
        copies = [NoisyCopy(np.where(mask, self.mask_id, sample.ids), mask) for mask in masks]
        return [*copies, sample.edited] if sample.edited else copies

    def num_rows(self, length: int, prompt_length: int, copies: int) -> int:
        clean, noisy = self.halves(length, prompt_length)
        return len(clean) + copies * len(noisy)

    def halves(self, length: int, prompt_length: int) -> tuple[range, range]:
        """The positions of the clean and of the noisy rows that can affect the loss.

        Nothing sees the last clean block, and noisy blocks inside the prompt hold no target.
        """
        if (size := self.block_size) is None:
            return range(0), range(length)
        first_scored = max(prompt_length - self.shift, 0)
        return range((length - 1) // size * size), range(first_scored // size * size, length)

    def spans(self, length: int, prompt_length: int, copies: int = 1) -> np.ndarray:
        """[rows, 4]: the clean rows, then the noisy rows, that each of a sample's rows sees."""
        clean, noisy = self.halves(length, prompt_length)
        size = self.block_size or length
        spans = np.zeros((len(clean) + len(noisy), 4), np.int64)
        spans[: len(clean), 1] = (np.arange(len(clean)) // size + 1) * size
        block_start = np.arange(noisy.start, noisy.stop) // size * size
        own_block = np.stack([block_start, np.minimum(block_start + size, length)], axis=1)
        spans[len(clean) :, 1] = block_start
        spans[len(clean) :, 2:] = own_block - noisy.start + len(clean)
        steps = np.array([0, 0, len(noisy), len(noisy)])
        later = (spans[len(clean) :] + number * steps for number in range(1, copies))
        return np.concatenate([spans, *later])

    def pack(self, samples: Sequence[Noised]) -> Pack:
        """The outputs are those of the scored tokens, by sample and then by copy."""
        ids, positions, rows, targets, spans, lengths, first_row = [], [], [], [], [], [], 0
        for sample in samples:
            own, copies = self.with_blocks_of(sample.block_size), self.copies(sample)
            clean, noisy = own.halves(len(sample.ids), sample.prompt_length)
            ids.append(sample.ids[: len(clean)])
            positions.append(np.arange(len(clean)))
            first_row += len(clean)
            for copy in copies:
                ids.append(copy.ids[noisy.start :])
                positions.append(np.arange(noisy.start, noisy.stop))
                rows.append(first_row - noisy.start + np.flatnonzero(copy.scored) - self.shift)
                targets.append(sample.ids[copy.scored])
                lengths.append(len(noisy))
                first_row += len(noisy)
            if self.block_size:
                spans.append(own.spans(len(sample.ids), sample.prompt_length, len(copies)))
        pattern = Visibility.of(spans) if self.block_size else Segments.of(lengths)
        return Pack(joined(ids), joined(positions), pattern, joined(rows), joined(targets))
