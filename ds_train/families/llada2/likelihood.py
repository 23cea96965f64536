"""A continuation's log-likelihood, by its evidence lower bound (ELBO; Nie et al., 2025).

With `l` of a block's `L` tokens masked, for `l` uniform in 1..L, the bound is the expectation of
`L / l` times their summed log-probabilities. Blocks add up, each given the clean ones before it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.generation.batching import Decoding
from ds_train.generation.block_diffusion import Denoise, denoiser
from ds_train.objectives.masked_diffusion import Diffusion


class Likelihood(NamedTuple):
    elbo: float
    is_greedy: bool
    """Whether committing the likeliest token, one at a time, writes the continuation."""


def likelihood(
    context: Sequence[int], continuation: Sequence[int], diffusion: Diffusion, draws: int, seed: int
) -> Decoding[Likelihood]:
    """With at most `draws` masks for each block. Under full attention, all is one block."""
    stop = len(context) + len(continuation)
    size, rng = diffusion.block_size or stop, np.random.default_rng(seed)
    # As in generation, the rest of the last block is masked.
    ids = torch.tensor([*context, *continuation, *[diffusion.mask_id] * (-stop % size)])
    denoise, elbo, is_greedy = denoiser(diffusion), 0.0, True
    for start in range(len(context) // size * size, stop if continuation else 0, size):
        places = range(max(start, len(context)), min(start + size, stop))
        block = _Block(denoise, ids, slice(start, start + size), diffusion.mask_id)
        yield from block.predict(tuple(places))  # first: with a shift, the denoiser relies on it
        masks = _stratified_masks(places, draws, rng)
        for mask in masks:
            known = yield from block.predict(mask)
            elbo += known.log_probability * len(places) / len(mask) / len(masks)
        is_greedy = is_greedy and (yield from block.is_written(tuple(places)))
    return Likelihood(elbo, is_greedy)


class _Prediction(NamedTuple):
    log_probability: float
    """Summed over the masked tokens."""
    surest: int
    """The place whose likeliest token is likeliest..."""
    is_correct: bool
    """...and whether that is the true one."""


class _Block:
    def __init__(self, denoise: Denoise, ids: Tensor, block: slice, mask_id: int) -> None:
        self._denoise, self._ids, self._block, self._mask_id = denoise, ids, block, mask_id
        self._known: dict[tuple[int, ...], _Prediction] = {}

    def predict(self, mask: tuple[int, ...]) -> Decoding[_Prediction]:
        """A short block has few masks, and each is run once."""
        if mask not in self._known:
            places = torch.tensor(mask)
            noisy = self._ids.index_fill(0, places, self._mask_id)
            logits = yield from self._denoise(noisy, self._block, places)
            scores, true = logits.float().log_softmax(-1), self._ids[places].to(logits.device)
            best, tokens = scores.max(-1)
            row = int(best.argmax())
            total = scores.gather(1, true[:, None]).sum().item()
            self._known[mask] = _Prediction(total, mask[row], bool(tokens[row] == true[row]))
        return self._known[mask]

    def is_written(self, mask: tuple[int, ...]) -> Decoding[bool]:
        while mask:
            _, surest, is_correct = yield from self.predict(mask)
            if not is_correct:
                return False
            mask = tuple(place for place in mask if place != surest)
        return True


def _stratified_masks(places: range, draws: int, rng: np.random.Generator) -> list[tuple[int, ...]]:
    """Their sizes are spread evenly over 1..L, which keeps the mean and lowers the variance."""
    draws, offset = draws // len(places) * len(places) or draws, rng.random()
    sizes = (math.floor((n + offset) / draws * len(places)) + 1 for n in range(draws))
    return [tuple(sorted(rng.choice(places, size, replace=False).tolist())) for size in sizes]
