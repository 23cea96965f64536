"""The weights that a new run starts from: `model.init_from`, backbones, or random values."""

import hashlib
import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_train.checkpoint import lora
from ds_train.checkpoint.description import read_description
from ds_train.checkpoint.format import Checkpoint
from ds_train.checkpoint.pretrained import fetch
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError
from ds_train.families import FAMILIES
from ds_train.family import Family
from ds_train.recipe.schema import Recipe
from ds_train.trainer.start.published_base import with_published_base

Shapes = Mapping[str, tuple[int, ...]]
_KEY = "model.init_from"
_MAX_LISTED = 12


class InitialWeights(NamedTuple):
    weights: Weights
    notes: list[str]
    """What was loaded from where."""


def initial_files(recipe: Recipe) -> Path | None:
    """The family's files in the checkpoint, or the export, that a new run starts from."""
    location = recipe.model.init_from
    if location and (checkpoint := Checkpoint.find(Path(location))):
        return checkpoint.files_for(recipe.family, *recipe.kin)
    return files_of_export(recipe)


def files_of_export(recipe: Recipe) -> Path | None:
    """A user's own family has no published layout, so its exports hold the files that it saved."""
    location = recipe.model.init_from
    if recipe.family in FAMILIES or not location or not read_description(_KEY, location):
        return None
    return fetch(_KEY, location, "*", ignore_patterns="model*.safetensors")


def open_init_from(family: Family[Any]) -> Weights | None:
    source = open_source(family)
    return None if source is None else family.adapted(source)


def open_source(family: Family[Any]) -> Weights | None:
    """The weights of `model.init_from`, before the family has fitted them to its model."""
    settings = family.recipe.model
    if settings.init_from is None:
        return None
    checkpoint = Checkpoint.find(Path(settings.init_from))
    if checkpoint is None:
        return family.published_weights(settings.init_from, settings.init_ema)
    if settings.init_ema and not checkpoint.has_ema:
        raise UserError(f"model.init_ema: {checkpoint.path} has no EMA. Set it to false.")
    checkpoint = with_published_base(checkpoint)
    # The same adapters go on learning. Any others become a part of the frozen weights.
    if family.recipe.lora and family.recipe.lora.continues(checkpoint.lora):
        return checkpoint.model_weights(settings.init_ema)
    return checkpoint.merged_weights(settings.init_ema)


def initial_weights(
    family: Family[Any],
    given: Weights | None,
    shapes: Shapes,
    parameters: Collection[str],
) -> InitialWeights:
    fresh = {
        name: LazyTensor.of(shapes[name], partial(_draw, family, name, shapes[name]))
        for name in parameters
    }
    if given is None:
        return InitialWeights(fresh, [])

    settings = family.recipe.model
    shapes = {n: shape for n, shape in shapes.items() if n in given or not lora.is_adapter(n)}
    differences = _differences(given, shapes)
    refused = [
        f"  {name}: {difference}"
        for name, difference in differences.items()
        if not any(fnmatchcase(name, pattern) for pattern in settings.allowed_differences())
    ]
    if refused:
        listing = "\n".join(_shortened(refused))
        raise UserError(
            f"model.init_from: {settings.init_from} does not fit the model:\n{listing}\n"
            "Match the model's size to it, or list name patterns in model.init_allow to start "
            "those tensors from scratch."
        )
    fitting = {name: given[name] for name in shapes if name not in differences}
    if not fitting:
        raise UserError(f"model.init_from: no tensor of {settings.init_from} fits the model.")
    notes = [f"Loading {len(fitting)} of {len(shapes)} tensors from {settings.init_from}"]
    notes += _shortened([f"  not loaded: {name}: {why}" for name, why in differences.items()])
    return InitialWeights(fresh | fitting, notes)


def with_backbones(initial: InitialWeights, backbones: Mapping[str, Weights]) -> InitialWeights:
    """A backbone must fill its whole module. What else it holds, such as a head, is unused."""
    fresh = initial.weights
    weights, notes = dict(fresh), list(initial.notes)
    for prefix, stored in backbones.items():
        names = [name for name in fresh if name.startswith(prefix) and not lora.is_adapter(name)]
        for name in names:
            given, shape = stored.get(name.removeprefix(prefix)), fresh[name].shape
            if not given or given.shape[1:] != shape[1:] or given.shape[0] > shape[0]:
                found = list(given.shape) if given else "missing"
                raise UserError(
                    f"the pretrained weights do not fit their own config: {name} should be "
                    f"{list(shape)}, but is {found}."
                )
            numel = math.prod(given.shape)
            new_rows = fresh[name].flat_part(numel, math.prod(shape) - numel)
            weights[name] = LazyTensor(shape, [*given.chunks, *new_rows.chunks])
        notes.append(
            f"Loading {len(names)} pretrained tensors into {prefix or 'the model.'}".rstrip(".")
        )
    return InitialWeights(weights, notes)


def _shortened(lines: list[str]) -> list[str]:
    more = [f"  and {len(lines) - _MAX_LISTED} more"] if len(lines) > _MAX_LISTED else []
    return lines[:_MAX_LISTED] + more


def _differences(given: Weights, shapes: Shapes) -> dict[str, str]:
    differences = {}
    for name, shape in shapes.items():
        if name not in given:
            differences[name] = "missing"
        elif given[name].shape != shape:
            differences[name] = f"{list(given[name].shape)} there, {list(shape)} in the model"
    return differences | {name: "not in the model" for name in given if name not in shapes}


def _draw(family: Family[Any], name: str, shape: tuple[int, ...]) -> Tensor:
    # A generator per tensor, so that no value depends on which tensors a rank happens to hold.
    digest = hashlib.sha256(f"{family.recipe.run.seed}/{name}".encode()).digest()
    rng = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
    is_adapter = family.recipe.lora and lora.is_adapter(name)
    return (lora.initial_value if is_adapter else family.initial_value)(name, shape, rng)
