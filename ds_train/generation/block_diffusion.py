"""Decoding a masked-diffusion model: block by block, the most confident tokens first."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_train.generation.batching import Decoding
from ds_train.generation.decoder_passes import TokenRequest
from ds_train.generation.kv_cache import KVCache
from ds_train.generation.sampling import sample_tokens
from ds_train.objectives.masked_diffusion import Diffusion
from ds_train.recipe.family_schema import TextSampleSection

Denoise = Callable[[Tensor, slice, Tensor], Decoding[Tensor]]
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
    seed: int,
) -> Decoding[list[int]]:
    """The tokens before the first end token. Blocks are counted from the start of the prompt."""
    rng, size = torch.Generator().manual_seed(seed), unmasking.block_size
    length = math.ceil((len(prompt) + settings.max_tokens) / size) * size
    ids = torch.tensor([*prompt, *[unmasking.mask_id] * (length - len(prompt))])
    is_open = torch.arange(length) >= len(prompt)

    for start in range(len(prompt) // size * size, length, size):
        block = slice(start, start + size)
        for step in itertools.count():
            if not len(places := start + is_open[block].nonzero()[:, 0]):
                break
            logits = yield from denoise(ids, block, places)
            tokens, confidence = sample_tokens(logits, settings, rng, unmasking.is_tempered)
            count = unmasking.commits(confidence, step)
            chosen = confidence.argsort(descending=True, stable=True)[:count]
            ids[places[chosen]], is_open[places[chosen]] = tokens[chosen], False

            # A committed token never changes, so nothing after a settled end token can matter.
            settled = ids[len(prompt) :][is_open.cumsum(0)[len(prompt) :] == 0].tolist()
            if ends := [n for n, token in enumerate(settled) if token in end_ids]:
                return settled[: ends[0]][: settings.max_tokens]
    return ids[len(prompt) :].tolist()[: settings.max_tokens]


def denoiser(diffusion: Diffusion) -> Denoise:
    """For a `Decoder` that was trained with this diffusion."""
    size, shift = diffusion.block_size, diffusion.shift
    cache, before_block = KVCache(), None

    def uncached(ids: Tensor, block: slice, places: Tensor) -> Decoding[Tensor]:
        """Under full attention every token sees the masks that remain, so all are run again."""
        rows = (places.numpy() - shift).clip(min=0)
        ((logits, _),) = yield [TokenRequest(KVCache(), ids.numpy(), rows, None, kept=0)]
        return logits

    def cached(ids: Tensor, block: slice, places: Tensor) -> Decoding[Tensor]:
        """Under block attention, finished blocks see nothing that will change, and are run once."""
        nonlocal cache, before_block
        start = cache.position  # what has finished since shares the block's first pass
        rows = (places.numpy() - shift).clip(min=0) - start
        # With a shift, the block's first token is predicted from outside it.
        is_outside = rows[0] < 0
        request = TokenRequest(
            cache,
            ids[start : block.stop].numpy(),
            rows[int(is_outside) :],
            size,
            block.start - start,
        )
        ((logits, cache),) = yield [request]
        if is_outside:
            assert before_block is not None
            return torch.cat([before_block, logits])
        before_block = logits[:1].clone() if shift else None
        return logits

    def denoise(ids: Tensor, block: slice, places: Tensor) -> Decoding[Tensor]:
        logits = yield from (cached if size else uncached)(ids, block, places)
        logits[:, diffusion.mask_id] = -math.inf
        return logits

    return denoise
