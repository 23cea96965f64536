"""Each source's loss, from the families' sums by sample."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ds_train.distributed.ranks import Ranks

LossWeights = Callable[[Mapping[str, float]], Mapping[str, float]]


def weighted_means(
    sums: Mapping[str, float], counts: Mapping[str, float], weights: Mapping[str, float]
) -> dict[str, float]:
    """`loss` and `loss/TERM`. A term with nothing to average is left out."""
    means = {name: total / counts[name] for name, total in sums.items() if counts[name]}
    terms = [weights[name] * mean for name, mean in means.items()]
    total = sum(terms) if terms else float("nan")
    return {"loss": total} | {f"loss/{name}": mean for name, mean in means.items()}


class SourceLosses:
    def __init__(self, names: Sequence[str], loss_weights: LossWeights) -> None:
        self._names = names
        self._loss_weights = loss_weights
        self._totals: dict[str, Tensor] = {}  # each [2, sources]

    def add(self, per_sample: Mapping[str, Tensor], sources: Sequence[int]) -> None:
        for term, values in per_sample.items():
            if term not in self._totals:
                self._totals[term] = values.new_zeros(2, len(self._names), dtype=torch.float64)
            index = torch.tensor(sources, dtype=torch.long).to(values.device, non_blocking=True)
            self._totals[term].index_add_(1, index, values.detach().double())

    def collect(self, ranks: Ranks) -> dict[str, float]:
        """Over what was added since the last call. Collective."""
        totals, self._totals = self._totals, {}
        if not totals:
            return {}
        by_source = ranks.sum(torch.stack(list(totals.values()))).permute(2, 1, 0).tolist()
        line = {}
        for name, rows in zip(self._names, by_source, strict=True):
            sums, counts = (dict(zip(totals, row, strict=True)) for row in rows)
            if any(counts.values()):
                means = weighted_means(sums, counts, self._loss_weights(counts))
                line[f"source/{name}/loss"] = means["loss"]
        return line
