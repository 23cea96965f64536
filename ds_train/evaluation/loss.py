"""The loss on a set of samples, as sums that can be added over ranks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from ds_train.data.loader import Step
from ds_train.data.samples import Skipped
from ds_train.family import Family
from ds_train.nn.execution.transfer import to_device


def weighted_means(
    sums: Mapping[str, float], counts: Mapping[str, float], weights: Mapping[str, float | None]
) -> dict[str, float]:
    """`loss` and `loss/TERM`. A term with nothing to average is left out."""
    means = {name: total / counts[name] for name, total in sums.items() if counts[name]}
    terms = [weight * mean for name, mean in means.items() if (weight := weights[name]) is not None]
    total = sum(terms) if terms else float("nan")
    return {"loss": total} | {logged_as(name, weights): mean for name, mean in means.items()}


def logged_as(term: str, weights: Mapping[str, float | None]) -> str:
    return term if weights[term] is None else f"loss/{term}"


@dataclass
class LossTotals:
    sums: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    samples: int = 0
    skipped: list[Skipped] = field(default_factory=list)

    def add(self, other: Self) -> None:
        self.sums.update(other.sums)
        self.counts.update(other.counts)
        self.samples += other.samples
        self.skipped += other.skipped

    def means(self, family: Family[Any]) -> dict[str, float]:
        return weighted_means(self.sums, self.counts, family.loss_weights(self.counts))


def measure_loss(
    family: Family[Any],
    model: nn.Module,
    steps: Iterable[Step],
    device: torch.device,
    by_source: Callable[[Mapping[str, Tensor], Sequence[int]], None] | None = None,
) -> LossTotals:
    totals, terms = LossTotals(), list(family.counts(family.collate([])))
    sums = torch.zeros(len(terms), dtype=torch.float64, device=device)
    for step in steps:
        totals.skipped += step.skipped
        for micro_batch in step.micro_batches:
            losses = family.losses(model, family.prepare(to_device(micro_batch.batch, device)))
            sums += torch.stack([losses.sums[term].double() for term in terms])
            totals.counts.update(micro_batch.counts)
            totals.samples += len(micro_batch.sources)
            if by_source:
                by_source(losses.per_sample, micro_batch.sources)
    totals.sums.update(dict(zip(terms, sums.tolist(), strict=True)))
    return totals
