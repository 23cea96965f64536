"""Answering: token by token in BAGEL, and block by block in LLaDA-o."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ds_train.families.unified.data.segments import Segment, Text
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.generate.runner import Runner
from ds_train.families.unified.recipe.llada_o import LladaOSample
from ds_train.generation.batching import Decoding
from ds_train.generation.block_diffusion import Unmasking, decode_blocks
from ds_train.generation.kv_cache import KVCache
from ds_train.generation.next_token import decode_tokens
from ds_train.recipe.family_schema import TextSampleSection


def write_tokens(
    runner: Runner, context: KVCache, vocabulary: Vocabulary, settings: TextSampleSection, seed: int
) -> Decoding[list[int]]:
    def feed(ids: Sequence[int]) -> Decoding[Tensor]:
        nonlocal context
        text = Text(np.array(ids), "causal", np.array([0]))
        ((logits, context, _),) = yield [runner.request(context, text)]
        return _writable(logits, vocabulary)

    return decode_tokens(feed, [vocabulary.start], [vocabulary.end], settings, seed)


def write_blocks(
    runner: Runner,
    prompt: Sequence[Segment],
    vocabulary: Vocabulary,
    settings: LladaOSample,
    seed: int,
) -> Decoding[list[int]]:
    """The first block opens with the start token."""
    is_cached = not runner.packer.merges_segments  # or the prompt would see the answer
    context, num_cached = (yield from runner.read(prompt if is_cached else [])), 0
    is_adaptive = settings.length == "adaptive"

    def denoise(ids: Tensor, block: slice, places: Tensor) -> Decoding[Tensor]:
        nonlocal context, num_cached
        if is_cached and is_adaptive and num_cached < block.start:
            finished = Text(ids[num_cached : block.start].numpy(), "full")
            context, num_cached = (yield from runner.read([finished], context)), block.start
        shown = ids[num_cached : block.stop if is_adaptive else None]
        text = Text(shown.numpy(), "full", places.numpy() - num_cached)
        request = (
            runner.request(context, text, False) if is_cached else runner.merged([*prompt, text])
        )
        ((logits, context, _),) = yield [request]
        return _writable(logits, vocabulary)

    def count(confidence: Tensor, step: int) -> int:
        if settings.threshold is not None:
            return max(int((confidence >= settings.threshold).sum()), 1)
        return math.ceil(len(confidence) / ((settings.block_steps or settings.block_size) - step))

    unmasking = Unmasking(vocabulary.mask, settings.block_size, count, is_tempered=False)
    start, end = [vocabulary.start], [vocabulary.end]
    return (yield from decode_blocks(denoise, start, end, unmasking, settings, seed))


def _writable(logits: Tensor, vocabulary: Vocabulary) -> Tensor:
    logits[:, vocabulary.never_written] = -math.inf
    return logits[:, : vocabulary.text_size]
