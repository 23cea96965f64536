"""A family's model as the recipe trains it: with its adapters, and its frozen parts."""

from collections import Counter
from typing import Any

from torch import nn

from ds_train.checkpoint import lora
from ds_train.checkpoint.weights import stored_parameters
from ds_train.errors import UserError, suggest
from ds_train.family import Family
from ds_train.nn.experts import routed_experts
from ds_train.nn.lora import LoraLinear
from ds_train.recipe.option_schema import LoraSection, is_named


def build_trainable(family: Family[Any], settings: LoraSection | None) -> nn.Module:
    recipe, model = family.recipe, family.build_model()
    if settings:
        add_adapters(model, family, settings)
    for name, parameter in stored_parameters(model).items():
        part = part_of(family, name, settings)
        is_chosen = not settings or lora.is_adapter(name) or part in settings.full_parts
        if not (is_chosen and recipe.optimizer.peak_lr(part)):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(
            "optimizer.part_lr freezes every parameter. Give one part a learning rate above 0."
        )
    if recipe.optimizer.router_bias_lr and not routed_experts(model):
        raise UserError("optimizer.router_bias_lr: the model has no routed experts. Set it to 0.")
    return model


def part_of(family: Family[Any], name: str, settings: LoraSection | None) -> str:
    """An adapter belongs to the part of its layer."""
    is_adapter = settings and lora.is_adapter(name)
    return family.part_of(f"{name.rsplit('.', 2)[0]}.weight" if is_adapter else name)


def add_adapters(model: nn.Module, family: Family[Any], settings: LoraSection) -> None:
    if settings.dropout and not family.implements("samples_of_rows"):
        raise UserError(f"lora.dropout: the family {family.recipe.family} has none. Set it to 0.")
    targets = _targets(model, family, settings)
    for pattern in settings.ranks:
        if not any(is_named(name, pattern) for name in targets):
            raise UserError(f"lora.ranks: no adapted layer is named '{pattern}'.")
    for name in targets:
        layer = model.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        adapted = LoraLinear(layer, settings.rank_of(name), settings.scale, settings.dora)
        model.set_submodule(name, adapted)


def adaptable_layers(model: nn.Module) -> list[str]:
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    return [
        name
        for name, module in model.named_modules()
        # A subclass computes something else, and a tied weight could not be merged.
        if type(module) is nn.Linear and uses[id(module.weight)] == 1
    ]


def block_prefixes(model: nn.Module, family: Family[Any]) -> tuple[str, ...]:
    """What the names inside the blocks begin with. Without blocks, every name counts."""
    blocks = (name for name, each in model.named_modules() if isinstance(each, family.blocks))
    return tuple(f"{name}." for name in blocks) or ("",)


def _targets(model: nn.Module, family: Family[Any], settings: LoraSection) -> list[str]:
    recipe, layers = family.recipe, adaptable_layers(model)
    if settings.targets is None:
        blocks = block_prefixes(model, family)
        layers = [name for name in layers if name.startswith(blocks)]
    else:
        for target in settings.targets:
            if not any(is_named(name, target) for name in layers):
                ends = sorted({name.rpartition(".")[2] for name in layers})
                raise UserError(
                    f"lora.targets: no linear layer is named '{target}'. {suggest(target, ends)}"
                )
        layers = [name for name in layers if any(is_named(name, t) for t in settings.targets)]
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
