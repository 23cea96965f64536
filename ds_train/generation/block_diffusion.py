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
"""From all ids, a block, and its places that may change: their logits. Earlier blocks are final."""


class Editing(NamedTuple):
    """LLaDA2.1's, with the limits of diffusers' `LLaDA2Pipeline`."""

    threshold: float
    """A written token gives way to another that is likelier than this."""
    steps: int
    """A block whose masks have lasted for so many passes ends with them."""
    post_steps: int
    """Any other gets one more pass, and up to so many others while it changes."""


class Unmasking(NamedTuple):
    """How a block is filled in."""

    mask_id: int
    block_size: int
    commits: Callable[[Tensor, int], int]
    """How many to commit, given the masked tokens' confidences and the passes over their block."""
    is_tempered: bool = True
    """Whether a confidence is the probability after the temperature, or the model's own."""
    editing: Editing | None = None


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
    editing = unmasking.editing

    for start in range(len(prompt) // size * size, length, size):
        own = torch.arange(max(start, len(prompt)), start + size)
        is_open, post_steps = torch.ones_like(own, dtype=torch.bool), 0
        for step in itertools.count():
            asked = torch.arange(len(own)) if editing else is_open.nonzero()[:, 0]
            logits = yield from denoise(ids, slice(start, start + size), own[asked])
            tokens, confidence = sample_tokens(logits, settings, rng, unmasking.is_tempered)
            post_steps += not is_open.any()
            differs = tokens != ids[own[asked]]
            taken = _taken(confidence, is_open[asked], differs, unmasking, step)
            ids[own[asked[taken]]], is_open[asked[taken]] = tokens[taken], False

            is_done = not is_open.any()
            if editing and post_steps:
                is_done = not taken.any() or post_steps > editing.post_steps
            elif editing:
                is_done = step + 1 >= editing.steps
            # Without editing a token is final, so nothing after a settled end token can matter.
            settled = ids[own[is_open.cumsum(0) == 0]].tolist() if is_done or not editing else []
            if ends := [n for n, token in enumerate(settled) if token in end_ids]:
                return ids[len(prompt) : own[ends[0]]].tolist()[: settings.max_tokens]
            if is_done:
                break
    return ids[len(prompt) :].tolist()[: settings.max_tokens]


def _taken(
    confidence: Tensor, is_open: Tensor, differs: Tensor, unmasking: Unmasking, step: int
) -> Tensor:
    """Which predictions a pass writes: in place of masks, and of tokens that they differ from."""
    taken, masks = torch.zeros_like(is_open), is_open.nonzero()[:, 0]
    if len(masks):
        surest = confidence[masks].argsort(descending=True, stable=True)
        taken[masks[surest[: unmasking.commits(confidence[masks], step)]]] = True
    if unmasking.editing:
        taken |= ~is_open & differs & (confidence > unmasking.editing.threshold)
    return taken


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
