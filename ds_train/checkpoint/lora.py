"""Low-rank adapters (Hu et al., 2021): where they go, how they start, and how they merge.

A checkpoint keeps a layer's adapter as `LAYER.lora_A.weight` and `LAYER.lora_B.weight`, beside the
frozen `LAYER.weight`.
"""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError, suggest
from ds_train.family import Family
from ds_train.nn.lora import LoraLinear
from ds_train.recipe.option_schema import LoraSection

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


class Adapter(NamedTuple):
    """It adds `up @ down` to its layer's weight."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the scale


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def add_adapters(model: nn.Module, family: Family[Any], settings: LoraSection) -> None:
    for name in _targets(model, family, settings):
        layer = model.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        model.set_submodule(name, LoraLinear(layer, settings.rank, settings.scale))


def _targets(model: nn.Module, family: Family[Any], settings: LoraSection) -> list[str]:
    modules, recipe = dict(model.named_modules()), family.recipe
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    layers = [
        name
        for name, module in modules.items()
        # A subclass computes something else, and a tied weight could not be merged.
        if type(module) is nn.Linear and uses[id(module.weight)] == 1
    ]
    if settings.targets is None:
        blocks = tuple(f"{n}." for n, each in modules.items() if isinstance(each, family.blocks))
        layers = [name for name in layers if name.startswith(blocks or "")]
    else:
        for target in settings.targets:
            if not any(_is_named(name, target) for name in layers):
                ends = sorted({name.rpartition(".")[2] for name in layers})
                raise UserError(
                    f"lora.targets: no linear layer is named '{target}'. {suggest(target, ends)}"
                )
        layers = [name for name in layers if any(_is_named(name, t) for t in settings.targets)]
    parts = {name: family.part_of(f"{name}.weight") for name in layers}
    chosen = [
        name
        for name, part in parts.items()
        if recipe.optimizer.peak_lr(part) and part not in settings.full_parts
    ]
    if not chosen:
        raise UserError(
            "lora: every target lies in a part that is frozen, or in lora.full_parts. "
            "Change lora.targets, or those."
        )
    return chosen


def _is_named(name: str, target: str) -> bool:
    return fnmatchcase(name, target) or fnmatchcase(name, f"*.{target}")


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
