"""Choosing tokens from their logits: temperature, top-k and top-p."""

import math

import torch
from torch import Tensor

from ds_train.recipe.family_schema import TextSampleSection


def sample_tokens(
    logits: Tensor, settings: TextSampleSection, rng: torch.Generator, is_tempered: bool = True
) -> tuple[Tensor, Tensor]:
    """[rows, vocabulary] -> each row's token, and its probability. Both are on the CPU.

    That probability is the one it was drawn with, or without `is_tempered` the model's own.
    """
    logits = logits.nan_to_num(nan=0.0, neginf=-math.inf)  # a diverged run still gets its preview
    if not settings.temperature:
        confidence, tokens = logits.softmax(dim=1).max(dim=1)
        return tokens.cpu(), confidence.cpu()
    whole = logits
    logits, order = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]), dim=1)
    chances = ((logits - logits[:, :1]) / settings.temperature).softmax(dim=1)
    if settings.top_p < 1:  # the token that crosses the limit stays
        chances = chances * (chances.cumsum(dim=1) - chances < settings.top_p)
        chances /= chances.sum(dim=1, keepdim=True)
    drawn = torch.multinomial(chances.cpu(), 1, generator=rng).to(chances.device)
    tokens, confidence = (values.gather(1, drawn)[:, 0] for values in (order, chances))
    if not is_tempered:
        confidence = whole.softmax(dim=1).gather(1, tokens[:, None])[:, 0]
    return tokens.cpu(), confidence.cpu()
