"""Writing with a masked-diffusion model: block by block, the most confident tokens first."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ds_train.nn.attention.kv_cache import KeyValueCache
from ds_train.nn.attention.segments import Segments
from ds_train.nn.decoder import Pack
from ds_train.objectives.masked_diffusion import Diffusion
from ds_train.objectives.tokens import propose
from ds_train.recipe.text_schema import BlockSampleSection

Predict = Callable[[Pack], Tensor]


class Denoiser(Protocol):
    def logits(self, ids: Tensor, block: slice) -> Tensor:
        """[block, vocabulary]. Everything before the block is final."""


class _Cached:
    """Under block attention, finished blocks see nothing that will change, so they are run once."""

    def __init__(self, predict: Predict, block_size: int, shift: int) -> None:
        self._predict, self._shift = predict, shift
        self._cache = KeyValueCache(block_size)
        self._before_block: Tensor | None = None

    def logits(self, ids: Tensor, block: slice) -> Tensor:
        start = self._cache.length  # what has finished since shares the block's first pass
        positions = torch.arange(start, block.stop)
        rows = torch.arange(max(block.start - self._shift, start), block.stop) - start
        logits = self._predict(Pack(ids[positions], positions, self._cache, rows))
        self._cache.truncate(block.start)
        if not self._shift:
            return logits
        if start < block.start or self._before_block is None:
            self._before_block = logits[:1]  # the block's first token is predicted from outside it
        return torch.cat([self._before_block, logits[block.start - block.stop : -1]])


class _Uncached:
    """Under full attention every token sees the masks that remain, so each pass runs them all."""

    def __init__(self, predict: Predict, shift: int) -> None:
        self._predict, self._shift = predict, shift

    def logits(self, ids: Tensor, block: slice) -> Tensor:
        positions = torch.arange(len(ids))
        rows = (positions[block] - self._shift).clamp(min=0)
        return self._predict(Pack(ids, positions, Segments.of([len(ids)]), rows))


def write_blocks(
    predict: Predict,
    diffusion: Diffusion,
    block_size: int,
    prompt: Sequence[int],
    end_ids: Collection[int],
    settings: BlockSampleSection,
) -> list[int]:
    """The tokens up to the first end token. Blocks are counted from the start of the prompt."""
    denoiser: Denoiser = _Uncached(predict, diffusion.shift)
    if diffusion.block_size:
        denoiser = _Cached(predict, block_size, diffusion.shift)
    rng = torch.Generator().manual_seed(settings.seed)
    length = math.ceil((len(prompt) + settings.max_tokens) / block_size) * block_size
    ids = torch.tensor([*prompt, *[diffusion.mask_id] * (length - len(prompt))])
    is_open = torch.arange(length) >= len(prompt)
    num_steps = settings.steps or block_size

    for start in range(len(prompt) // block_size * block_size, length, block_size):
        block = slice(start, start + block_size)
        for step in range(num_steps):
            if not len(candidates := is_open[block].nonzero()[:, 0]):
                break
            logits = denoiser.logits(ids, block)[candidates]
            logits[:, diffusion.mask_id] = -math.inf
            tokens, confidence = propose(logits, settings, rng)
            quota = block_size // num_steps + (step < block_size % num_steps)
            count = max(quota, int((confidence > settings.threshold).sum()))
            chosen = confidence.argsort(descending=True, stable=True)[:count]
            ids[start + candidates[chosen]] = tokens[chosen]
            is_open[start + candidates[chosen]] = False

            # A committed token never changes, so nothing after a settled end token can matter.
            settled = ids[len(prompt) :][is_open.cumsum(0)[len(prompt) :] == 0].tolist()
            if ends := [n for n, token in enumerate(settled) if token in end_ids]:
                return settled[: ends[0]][: settings.max_tokens]
    return ids[len(prompt) :].tolist()[: settings.max_tokens]
