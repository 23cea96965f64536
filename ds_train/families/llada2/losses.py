"""LLaDA2's loss: cross-entropy on masked tokens, and optionally the entropy of correct ones."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ds_train.families.llada2.data import Batch
from ds_train.family import Losses
from ds_train.objectives.next_token import sums_by_sample


def rows_of_terms(batch: Batch, confidence: float) -> dict[str, Tensor]:
    """[outputs] each. The confidence term is divided by the number of all masked tokens, which,
    unlike that of the correct ones, is known before the step runs."""
    rows = {"answer": ~batch.is_fill, "fill": batch.is_fill}
    if confidence:
        rows["confidence"] = torch.ones_like(batch.is_fill)
    return rows


def masked_losses(model: nn.Module, inputs: Batch, confidence: float) -> Losses:
    scores = model(inputs.pack, with_entropy=bool(confidence))
    sums, per_sample = {}, {}
    for term, rows in rows_of_terms(inputs, confidence).items():
        is_entropy = term == "confidence"
        values = scores.entropy * scores.is_correct if is_entropy else scores.loss * rows
        sums[term] = values.sum()
        per_sample[term] = sums_by_sample(values, rows, inputs.sample_of_output, inputs.num_samples)
    return Losses(sums, per_sample=per_sample)


def term_weights(counts: Mapping[str, float], confidence: float) -> Mapping[str, float]:
    """The answer and the EOS padding are logged apart, but make one mean over all masked tokens."""
    masked = max(counts["answer"] + counts["fill"], 1)
    weights = {term: counts[term] / masked for term in ("answer", "fill")}
    return weights | {"confidence": confidence}
