"""LoRA dropout. Each sample drops ranks of its own, so no mask depends on the layout."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from ds_train.nn.lora import LoraLinear


class LoraDropout:
    def __init__(self, model: nn.Module, rate: float, dtype: torch.dtype) -> None:
        self._rate, self._dtype = rate, dtype
        layers = model.named_modules() if rate else ()
        self._layers = {name: each for name, each in layers if isinstance(each, LoraLinear)}

    @contextmanager
    def applied(
        self,
        generators: Sequence[np.random.Generator],
        samples_of_rows: Mapping[str, Tensor],
        device: torch.device,
    ) -> Iterator[None]:
        """Around a micro-batch's forward and backward pass, as the second may recompute.

        There is a generator for each sample. `samples_of_rows` is as `Family` describes it.
        """
        if self._layers and generators:
            ranks = [layer.rank for layer in self._layers.values()]
            kept = np.stack([rng.random(sum(ranks)) >= self._rate for rng in generators])
            table = torch.from_numpy(kept).to(device, non_blocking=True)  # [samples, all ranks]
            factors = (table.to(self._dtype) / (1 - self._rate)).split(ranks, dim=1)
            owners = {key: t.to(device, non_blocking=True) for key, t in samples_of_rows.items()}
            for (name, layer), own in zip(self._layers.items(), factors, strict=True):
                rows = next((owners[key] for key in owners if re.search(key, name)), None)
                layer.dropout = own[rows] if rows is not None and len(rows) else None
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.dropout = None
