"""Low-rank adapters (Hu et al., 2021): where they go, how they start, and how they merge.

A checkpoint keeps a layer's adapter as `LAYER.lora_A.weight` and `LAYER.lora_B.weight`, beside the
frozen `LAYER.weight`. Under DoRA (Liu et al., 2024), `LAYER.lora_growth.weight` is how much longer
each row is than the frozen one.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.recipe.option_schema import LoraSection

DOWN, UP, GROWTH = ".lora_A.weight", ".lora_B.weight", ".lora_growth.weight"
SHORTEST_ROW = 1e-12  # added to each length, as a row of zeros has no direction


def row_lengths(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32) + SHORTEST_ROW


class Adapter(NamedTuple):
    """It adds `up @ down` to its layer's weight, and multiplies each row by its `gain`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the scale
    gain: Tensor | None = None  # [outputs]

    def applied_to(self, weight: Tensor) -> Tensor:
        adapted = weight.addmm(self.up, self.down)
        return adapted if self.gain is None else adapted.mul_(self.gain[:, None])

    def with_row_lengths(self, lengths: Tensor, weight: Tensor) -> "Adapter":
        """DoRA's magnitudes. A row whose length is NaN keeps the one that it has."""
        gain = lengths / row_lengths(weight.addmm(self.up, self.down))
        return self._replace(gain=torch.where(lengths.isnan(), 1.0, gain))

    def scaled(self, strength: float) -> "Adapter":
        """One that changes the weight so many times as much."""
        if self.gain is None:
            return self._replace(up=self.up * strength)
        gain = 1 + strength * (self.gain - 1)
        return Adapter(self.down, self.up * (strength * self.gain / gain)[:, None], gain)


@dataclass(frozen=True)
class AdapterSet:
    """All that a LoRA has trained, under the model's own names."""

    ranks: Mapping[str, int]
    """By layer."""
    read: Callable[[str], Adapter]
    """Under DoRA, it reads the layer's frozen weight too."""
    is_dora: bool
    whole: Weights = field(default_factory=dict)
    """Tensors that were trained in full."""
    trigger: str = ""
    """As its file states it."""

    @classmethod
    def of_run(cls, weights: Weights, settings: LoraSection, trained: Collection[str] = ()) -> Self:
        def read(layer: str) -> Adapter:
            up = weights[layer + UP].read() * settings.scale
            adapter = Adapter(weights[layer + DOWN].read(), up)
            if not settings.dora:
                return adapter
            weight = weights[f"{layer}.weight"].read()
            lengths = row_lengths(weight) + weights[layer + GROWTH].read()
            return adapter.with_row_lengths(lengths, weight)

        ranks = {n.removesuffix(DOWN): t.shape[0] for n, t in weights.items() if n.endswith(DOWN)}
        whole = {name: weights[name] for name in trained if not is_adapter(name)}
        return cls(ranks, read, settings.dora, whole)

    def scaled(self, strength: float, base: Weights) -> "AdapterSet":
        if strength == 1:
            return self

        def blended(name: str) -> Tensor:
            return base[name].read().lerp_(self.whole[name].read(), strength)

        def read(layer: str) -> Adapter:
            return self.read(layer).scaled(strength)

        whole = {n: LazyTensor.of(t.shape, partial(blended, n)) for n, t in self.whole.items()}
        return AdapterSet(self.ranks, read, self.is_dora, whole, self.trigger)

    def merged_into(self, base: Weights) -> dict[str, LazyTensor]:
        """The weights of the plain model that computes the same function."""

        def adapted(layer: str) -> Tensor:
            return self.read(layer).applied_to(base[f"{layer}.weight"].read())

        changed = {
            f"{layer}.weight": LazyTensor.of(base[f"{layer}.weight"].shape, partial(adapted, layer))
            for layer in self.ranks
        }
        return {**without_adapters(base), **self.whole, **changed}

    def as_parameters(self, base: Weights, settings: LoraSection) -> dict[str, LazyTensor]:
        """Of a run that goes on training them. It is the inverse of `of_run`."""

        def value(layer: str, ending: str) -> Tensor:
            adapter = self.read(layer)
            if ending != GROWTH:
                return adapter.down if ending == DOWN else adapter.up / settings.scale
            weight = base[f"{layer}.weight"].read()
            lengths = row_lengths(adapter._replace(gain=None).applied_to(weight))
            return lengths * (1 if adapter.gain is None else adapter.gain) - row_lengths(weight)

        parameters = dict(self.whole)
        for layer, rank in self.ranks.items():
            outputs, inputs = base[f"{layer}.weight"].shape
            shapes = {DOWN: [rank, inputs], UP: [outputs, rank]}
            for ending, shape in (shapes | ({GROWTH: [outputs]} if settings.dora else {})).items():
                parameters[layer + ending] = LazyTensor.of(shape, partial(value, layer, ending))
        return parameters


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP, GROWTH))


def without_adapters(weights: Weights) -> dict[str, LazyTensor]:
    return {name: tensor for name, tensor in weights.items() if not is_adapter(name)}


def initial_value(name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """As peft's own, with which the model starts unchanged."""
    if not name.endswith(DOWN):
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=rng)
