"""LLaDA2's loss: cross-entropy on masked tokens and on drafts, and the entropy of correct ones."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ds_train.families.llada2.data import Batch, Term
from ds_train.families.llada2.recipe import DiffusionSection
from ds_train.family import Losses

_MASKED, _VISIBLE = ("answer", "fill"), ("edit", "keep")


def term_counts(batch: Batch, settings: DiffusionSection) -> dict[str, float]:
    """The confidence term is divided by the number of all masked tokens, which, unlike that of the
    correct ones, is known before the step runs."""
    counts: dict[str, float] = {n: int(batch.counts[t].sum()) for n, t in _terms(settings).items()}
    if settings.confidence:
        counts["confidence"] = int((batch.terms <= Term.FILL).sum())
    return counts


def masked_losses(model: nn.Module, inputs: Batch, settings: DiffusionSection) -> Losses:
    scores = model(inputs.pack, with_entropy=bool(settings.confidence), added=inputs.mask_noise)

    def by_sample(values: Tensor) -> Tensor:
        return values.new_zeros(inputs.num_samples).index_add(0, inputs.sample_of_output, values)

    weighted = scores.loss * inputs.weights
    terms = {
        name: (weighted * (inputs.terms == term), inputs.counts[term])
        for name, term in _terms(settings).items()
    }
    if settings.confidence:
        is_masked = (inputs.terms <= Term.FILL).float()
        terms["confidence"] = scores.entropy * scores.is_correct * is_masked, by_sample(is_masked)
    return Losses(
        {name: values.sum() for name, (values, _) in terms.items()},
        per_sample={name: torch.stack([by_sample(v), n]) for name, (v, n) in terms.items()},
    )


def term_weights(counts: Mapping[str, float], settings: DiffusionSection) -> Mapping[str, float]:
    """Each pair of terms is logged apart, but makes one mean."""
    weights, editing = {"confidence": settings.confidence}, settings.editing
    for names, weight in {_MASKED: 1.0, **({_VISIBLE: editing.weight} if editing else {})}.items():
        total = max(sum(counts[name] for name in names), 1)
        weights |= {name: weight * counts[name] / total for name in names}
    return weights


def _terms(settings: DiffusionSection) -> dict[str, Term]:
    names = _MASKED + _VISIBLE if settings.editing else _MASKED
    return {name: Term[name.upper()] for name in names}
