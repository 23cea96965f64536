"""Adapters as other tools store them. The scale is a part of the values, so alpha is the rank."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ds_train.checkpoint.lora import DOWN, UP, Adapter, row_lengths
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.recipe.names import split_revision


@dataclass(frozen=True)
class LayoutAdapters:
    """All are named as in one layout."""

    adapters: dict[str, Adapter]
    whole: Weights
    base: Weights
    """They are read only for DoRA, and for the differences of `whole`."""

    @property
    def is_dora(self) -> bool:
        return any(adapter.gain is not None for adapter in self.adapters.values())

    def for_peft(self, prefix: str) -> dict[str, LazyTensor]:
        tensors = self._matrices(prefix) | {prefix + n: t for n, t in self.whole.items()}
        for layer, adapter in self.adapters.items() if self.is_dora else ():
            lengths = row_lengths(adapter._replace(gain=None).applied_to(self._weight(layer)))
            tensors[f"{prefix}{layer}.lora_magnitude_vector"] = _lazy(_gained(lengths, adapter))
        return tensors

    def for_comfyui(self) -> dict[str, LazyTensor]:
        """It divides `dora_scale` by the lengths of the frozen rows, and not the adapted ones."""
        tensors = self._matrices(prefix := "diffusion_model.")
        for layer, adapter in self.adapters.items() if self.is_dora else ():
            scale = _gained(row_lengths(self._weight(layer)), adapter)
            tensors[f"{prefix}{layer}.dora_scale"] = _lazy(scale[:, None])
        for name, tensor in self.whole.items():
            module, _, kind = name.rpartition(".")
            difference = tensor.read() - self.base[name].read()
            tensors[f"{prefix}{module}.{'diff_b' if kind == 'bias' else 'diff'}"] = _lazy(
                difference
            )
        return tensors

    def peft_config(self, base: str) -> dict[str, Any]:
        ranks = {layer: len(adapter.down) for layer, adapter in self.adapters.items()}
        ((usual, _),) = Counter(ranks.values()).most_common(1)
        unusual = {re.escape(layer): rank for layer, rank in ranks.items() if rank != usual}
        name, revision = split_revision(base)
        return {
            "peft_type": "LORA",
            "base_model_name_or_path": name,
            **revision,
            "target_modules": list(ranks),
            "modules_to_save": sorted({name.rpartition(".")[0] for name in self.whole}) or None,
            "r": usual,
            "lora_alpha": usual,
            "rank_pattern": unusual,
            "alpha_pattern": unusual,
            "use_dora": self.is_dora,
        }

    def _matrices(self, prefix: str) -> dict[str, LazyTensor]:
        return {
            prefix + layer + ending: _lazy(matrix)
            for layer, adapter in self.adapters.items()
            for ending, matrix in ((DOWN, adapter.down), (UP, adapter.up))
        }

    def _weight(self, layer: str) -> Tensor:
        return self.base[f"{layer}.weight"].read()


def _gained(lengths: Tensor, adapter: Adapter) -> Tensor:
    return lengths if adapter.gain is None else lengths * adapter.gain


def _lazy(tensor: Tensor) -> LazyTensor:
    return LazyTensor.of(tensor.shape, tensor.detach)
