"""Low-rank adapters (Hu et al., 2021): where they go, how they start, and how they merge.

A checkpoint keeps a layer's adapter as `LAYER.lora_A.weight` and `LAYER.lora_B.weight`, beside the
frozen `LAYER.weight`.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.recipe.option_schema import LoraSection

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


class Adapter(NamedTuple):
    """It adds `up @ down` to its layer's weight."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the scale


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def initial_value(name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """As peft's own, with which the model starts unchanged."""
    if name.endswith(_UP):
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=rng)


def adapted_layers(weights: Weights) -> list[str]:
    return [name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN)]


def read_adapter(weights: Weights, layer: str, settings: LoraSection) -> Adapter:
    return Adapter(weights[layer + _DOWN].read(), weights[layer + _UP].read() * settings.scale)


def stored_adapters(adapters: Mapping[str, Adapter], prefix: str) -> dict[str, LazyTensor]:
    return {
        prefix + layer + ending: LazyTensor.of(matrix.shape, matrix.detach)
        for layer, adapter in adapters.items()
        for ending, matrix in zip((_DOWN, _UP), adapter, strict=True)
    }


def merged(weights: Weights, settings: LoraSection) -> dict[str, LazyTensor]:
    """The weights of the plain model that computes the same function."""

    def adapted(layer: str) -> Tensor:
        down, up = read_adapter(weights, layer, settings)
        return weights[f"{layer}.weight"].read().addmm_(up, down)

    plain = {name: tensor for name, tensor in weights.items() if not is_adapter(name)}
    return plain | {
        f"{layer}.weight": LazyTensor.of(plain[f"{layer}.weight"].shape, partial(adapted, layer))
        for layer in adapted_layers(weights)
    }
