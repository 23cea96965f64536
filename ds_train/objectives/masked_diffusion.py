"""Masked diffusion (Nie et al., 2025) and its block-wise form (Arriola et al., 2025).

Some of an answer's tokens are masked, and the model is scored on those. Under block diffusion, a
noisy block sees itself and the clean blocks before it, so one pass trains every block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ds_train.nn.attention.patterns import Segments, Visibility
from ds_train.nn.decoder import Pack, joined


class Noised(NamedTuple):
    ids: np.ndarray  # [length], clean
    masked: np.ndarray  # [length], bool
    prompt_length: int
    """Nothing before it can be masked."""


def sample_mask(
    maskable: np.ndarray, noise: tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """One rate for the sample, then a coin for each token."""
    rate = rng.uniform(*noise)
    return maskable & (rng.random(len(maskable)) < rate)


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

    def halves(self, length: int, prompt_length: int) -> tuple[range, range]:
        """The positions of the clean and of the noisy rows that can affect the loss.

        Nothing sees the last clean block, and noisy blocks inside the prompt hold no target.
        """
        if (size := self.block_size) is None:
            return range(0), range(length)
        first_scored = max(prompt_length - self.shift, 0)
        return range((length - 1) // size * size), range(first_scored // size * size, length)

    def spans(self, length: int, prompt_length: int) -> np.ndarray:
        """[rows, 4]: the clean rows, then the noisy rows, that each of a sample's rows sees."""
        clean, noisy = self.halves(length, prompt_length)
        size = self.block_size or length
        spans = np.zeros((len(clean) + len(noisy), 4), np.int64)
        spans[: len(clean), 1] = (np.arange(len(clean)) // size + 1) * size
        block_start = np.arange(noisy.start, noisy.stop) // size * size
        own_block = np.stack([block_start, np.minimum(block_start + size, length)], axis=1)
        spans[len(clean) :, 1] = block_start
        spans[len(clean) :, 2:] = own_block - noisy.start + len(clean)
        return spans

    def pack(self, samples: Sequence[Noised]) -> Pack:
        """The outputs are those of the masked tokens, in order."""
        ids, positions, rows, first_row = [], [], [], 0
        for clean_ids, masked, prompt_length in samples:
            clean, noisy = self.halves(len(clean_ids), prompt_length)
            noisy_ids = np.where(masked, self.mask_id, clean_ids)
            ids += [clean_ids[: len(clean)], noisy_ids[noisy.start :]]
            positions += [np.arange(len(clean)), np.arange(noisy.start, noisy.stop)]
            rows.append(first_row + len(clean) - noisy.start + np.flatnonzero(masked) - self.shift)
            first_row += len(clean) + len(noisy)
        pattern: Segments | Visibility
        if self.block_size is None:
            pattern = Segments.of([len(sample.ids) for sample in samples])
        else:
            pattern = Visibility.of([self.spans(len(s.ids), s.prompt_length) for s in samples])
        targets = joined([sample.ids[sample.masked] for sample in samples])
        return Pack(joined(ids), joined(positions), pattern, joined(rows), targets)
