"""Answering: token by token in BAGEL, and block by block in LLaDA-o."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ds_train.families.unified.data.segments import Segment, Text
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.generate.runner import Runner
from ds_train.families.unified.recipe import LladaOSample
from ds_train.generation.block_diffusion import Unmasking, decode_blocks
from ds_train.generation.kv_cache import KVCache
from ds_train.generation.next_token import decode_tokens
from ds_train.recipe.family_schema import TextSampleSection


def write_tokens(
    runner: Runner, context: KVCache, vocabulary: Vocabulary, settings: TextSampleSection
) -> list[int]:
    def feed(ids: Sequence[int]) -> Tensor:
        nonlocal context
        logits, context = runner.step(context, Text(np.array(ids), "causal", np.array([0])))
        return _writable(logits, vocabulary)

    return decode_tokens(feed, [vocabulary.start], [vocabulary.end], settings)


def write_blocks(
    runner: Runner, prompt: Sequence[Segment], vocabulary: Vocabulary, settings: LladaOSample
) -> list[int]:
    """The first block opens with the start token."""
    is_cached = not runner.packer.merges_segments  # or the prompt would see the answer
    context, num_cached = runner.read(prompt) if is_cached else None, 0
    is_adaptive = settings.length == "adaptive"

    def denoise(ids: Tensor, block: slice, places: Tensor) -> Tensor:
        nonlocal context, num_cached
        if context and is_adaptive and num_cached < block.start:
            finished = Text(ids[num_cached : block.start].numpy(), "full")
            context, num_cached = runner.read([finished], context), block.start
        shown = ids[num_cached : block.stop if is_adaptive else None]
        text = Text(shown.numpy(), "full", places.numpy() - num_cached)
        logits = runner.step(context, text)[0] if context else runner.logits([*prompt, text])
        return _writable(logits, vocabulary)

    def count(confidence: Tensor, step: int) -> int:
        if settings.threshold is not None:
            return max(int((confidence >= settings.threshold).sum()), 1)
        return math.ceil(len(confidence) / ((settings.block_steps or settings.block_size) - step))

    unmasking = Unmasking(vocabulary.mask, settings.block_size, count, is_tempered=False)
    return decode_blocks(denoise, [vocabulary.start], [vocabulary.end], unmasking, settings)


def _writable(logits: Tensor, vocabulary: Vocabulary) -> Tensor:
    logits[:, vocabulary.never_written] = -math.inf
    return logits[:, : vocabulary.text_size]
