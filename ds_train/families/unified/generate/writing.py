"""Answering: token by token in BAGEL, and block by block in LLaDA-o."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ds_train.families.unified.data.segments import Segment, Text
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.generate.context import Context, Runner
from ds_train.families.unified.recipe import LladaOSample
from ds_train.objectives.tokens import propose
from ds_train.recipe.text_schema import TextSampleSection


def write_tokens(
    runner: Runner,
    prompt: Sequence[Segment],
    vocabulary: Vocabulary,
    settings: TextSampleSection,
    before: Context | None = None,
) -> list[int]:
    context, rng = runner.read(prompt, before), torch.Generator().manual_seed(settings.seed)
    ids = [vocabulary.start]
    while len(ids) <= settings.max_tokens:
        logits, context = runner.step(context, Text(np.array(ids[-1:]), "causal", np.array([0])))
        token = int(propose(_writable(logits, vocabulary), settings, rng)[0])
        if token == vocabulary.end:
            break
        ids.append(token)
    return ids[1:]


def write_blocks(
    runner: Runner, prompt: Sequence[Segment], vocabulary: Vocabulary, settings: LladaOSample
) -> list[int]:
    """The first block opens with the start token. The one that holds an end token is the last."""
    is_cached = not runner.packer.merges_segments  # or the prompt would see the answer
    context = runner.read(prompt) if is_cached else None
    rng, size = torch.Generator().manual_seed(settings.seed), settings.block_size
    ids = np.full(math.ceil((settings.max_tokens + 1) / size) * size, vocabulary.mask)
    ids[0], num_cached = vocabulary.start, 0

    def logits_at(stop: int, places: np.ndarray) -> Tensor:
        text = Text(ids[num_cached:stop], "full", places - num_cached)
        logits = runner.step(context, text)[0] if context else runner.logits([*prompt, text])
        return _writable(logits, vocabulary)

    for stop in range(size, len(ids) + 1, size):
        shown = stop if settings.length == "adaptive" else len(ids)
        masked = np.arange(max(stop - size, 1), stop)
        _unmask(ids, masked, partial(logits_at, shown), settings, rng)
        if len(ends := np.flatnonzero(ids[:stop] == vocabulary.end)):
            ids = ids[: ends[0]]
            break
        if context and settings.length == "adaptive":
            context, num_cached = runner.read([Text(ids[num_cached:stop], "full")], context), stop
    return ids[1:].tolist()[: settings.max_tokens]


def _unmask(
    ids: np.ndarray,
    masked: np.ndarray,
    logits_at: Callable[[np.ndarray], Tensor],
    settings: LladaOSample,
    rng: torch.Generator,
) -> None:
    """Fills those places, the most confident first. Each pass commits at least one."""
    passes_left = settings.block_steps or settings.block_size
    while len(masked):
        tokens, confidence = propose(logits_at(masked), settings, rng, is_tempered=False)
        if settings.threshold is None:
            count, passes_left = math.ceil(len(masked) / passes_left), passes_left - 1
        else:
            count = max(int((confidence >= settings.threshold).sum()), 1)
        chosen = confidence.argsort(descending=True, stable=True)[:count].numpy()
        ids[masked[chosen]] = tokens.numpy()[chosen]
        masked = np.delete(masked, chosen)


def _writable(logits: Tensor, vocabulary: Vocabulary) -> Tensor:
    logits[:, vocabulary.never_written] = -math.inf
    return logits[:, : vocabulary.text_size]
