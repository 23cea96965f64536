"""Decoding a masked-diffusion model: block by block, the most confident tokens first."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ds_train.generation.kv_cache import CachedAttention, KVCache
from ds_train.generation.sampling import sample_tokens
from ds_train.nn.attention.patterns import Segments
from ds_train.nn.decoder import Pack
from ds_train.objectives.masked_diffusion import Diffusion
from ds_train.recipe.family_schema import TextSampleSection

Predict = Callable[[Pack], Tensor]
Denoise = Callable[[Tensor, slice, Tensor], Tensor]
"""From all ids, a block, and its places that are masked: their logits. Earlier blocks are final."""


class Unmasking(NamedTuple):
    """How a block is filled in."""

    mask_id: int
    block_size: int
    commits: Callable[[Tensor, int], int]
    """How many to commit, given the masked tokens' confidences and the passes over their block."""
    is_tempered: bool = True
    """Whether a confidence is the probability after the temperature, or the model's own."""


def decode_blocks(
    denoise: Denoise,
    prompt: Sequence[int],
    end_ids: Collection[int],
    unmasking: Unmasking,
    settings: TextSampleSection,
) -> list[int]:
    """The tokens before the first end token. Blocks are counted from the start of the prompt."""
    rng, size = torch.Generator().manual_seed(settings.seed), unmasking.block_size
    length = math.ceil((len(prompt) + settings.max_tokens) / size) * size
    ids = torch.tensor([*prompt, *[unmasking.mask_id] * (length - len(prompt))])
    is_open = torch.arange(length) >= len(prompt)

    for start in range(len(prompt) // size * size, length, size):
        block = slice(start, start + size)
        for step in itertools.count():
            if not len(places := start + is_open[block].nonzero()[:, 0]):
                break
            logits = denoise(ids, block, places)
            tokens, confidence = sample_tokens(logits, settings, rng, unmasking.is_tempered)
            count = unmasking.commits(confidence, step)
            chosen = confidence.argsort(descending=True, stable=True)[:count]
            ids[places[chosen]], is_open[places[chosen]] = tokens[chosen], False

            # A committed token never changes, so nothing after a settled end token can matter.
            settled = ids[len(prompt) :][is_open.cumsum(0)[len(prompt) :] == 0].tolist()
            if ends := [n for n, token in enumerate(settled) if token in end_ids]:
                return settled[: ends[0]][: settings.max_tokens]
    return ids[len(prompt) :].tolist()[: settings.max_tokens]


def denoiser(predict: Predict, diffusion: Diffusion) -> Denoise:
    """For a `Decoder` that was trained with this diffusion."""
    of_block: Callable[[Tensor, slice], Tensor] = partial(_uncached, predict, diffusion.shift)
    if diffusion.block_size:
        of_block = _Cached(predict, diffusion.block_size, diffusion.shift)

    def denoise(ids: Tensor, block: slice, places: Tensor) -> Tensor:
        logits = of_block(ids, block)[places - block.start]
        logits[:, diffusion.mask_id] = -math.inf
        return logits

    return denoise


def _uncached(predict: Predict, shift: int, ids: Tensor, block: slice) -> Tensor:
    """Under full attention every token sees the masks that remain, so each pass runs them all."""
    positions = torch.arange(len(ids))
    rows = (positions[block] - shift).clamp(min=0)
    return predict(Pack(ids, positions, Segments.of([len(ids)]), rows))


class _Cached:
    """Under block attention, finished blocks see nothing that will change, so they are run once."""

    def __init__(self, predict: Predict, block_size: int, shift: int) -> None:
        self._predict, self._block_size, self._shift = predict, block_size, shift
        self._cache = KVCache()
        self._before_block: Tensor | None = None

    def __call__(self, ids: Tensor, block: slice) -> Tensor:
        start = self._cache.position  # what has finished since shares the block's first pass
        attention = CachedAttention([self._cache], self._block_size)
        positions = torch.arange(start, block.stop)
        rows = torch.arange(max(block.start - self._shift, start), block.stop) - start
        logits = self._predict(Pack(ids[positions], positions, attention, rows))
        self._cache = attention.extended(len(positions)).prefix(block.start)
        if not self._shift:
            return logits
        if start < block.start or self._before_block is None:
            self._before_block = logits[:1]  # the block's first token is predicted from outside it
        return torch.cat([self._before_block, logits[block.start - block.stop : -1]])
