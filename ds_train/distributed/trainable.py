"""A family's model as the recipe trains it: with its adapters, and its frozen parts."""

from typing import Any

from torch import nn

from ds_train.checkpoint import lora
from ds_train.checkpoint.weights import stored_parameters
from ds_train.errors import UserError
from ds_train.family import Family


def build_trainable(family: Family[Any]) -> tuple[nn.Module, dict[str, list[nn.Parameter]]]:
    """The model, and its trained parameters by part."""
    recipe, model = family.recipe, family.build_model()
    if recipe.lora:
        lora.add_adapters(model, family, recipe.lora)
    trained: dict[str, list[nn.Parameter]] = {}
    for name, parameter in stored_parameters(model).items():
        part = part_of(family, name)
        is_chosen = not recipe.lora or lora.is_adapter(name) or part in recipe.lora.full_parts
        if parameter.requires_grad and is_chosen and recipe.optimizer.peak_lr(part):
            trained.setdefault(part, []).append(parameter)
        else:
            parameter.requires_grad_(False)
    if not trained:
        raise UserError("optimizer.part_lr freezes every parameter. Give one part a rate above 0.")
    return model, trained


def part_of(family: Family[Any], name: str) -> str:
    """An adapter belongs to the part of its layer."""
    is_adapter = family.recipe.lora and lora.is_adapter(name)
    return family.part_of(f"{name.rsplit('.', 2)[0]}.weight" if is_adapter else name)
