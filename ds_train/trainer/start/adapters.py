"""Adapters that were trained elsewhere: for `lora.init_from`, and for a command's `--lora`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ds_train.checkpoint.adapters.files import open_adapter_file
from ds_train.checkpoint.adapters.reading import read_adapters
from ds_train.checkpoint.export.exporter import Exporter
from ds_train.checkpoint.format import Checkpoint
from ds_train.checkpoint.lora import DOWN, UP, AdapterSet, is_adapter, without_adapters
from ds_train.checkpoint.pretrained import headers_only
from ds_train.checkpoint.weights import LazyTensor, Weights, stored_tensors
from ds_train.distributed.trainable import adaptable_layers
from ds_train.errors import UserError
from ds_train.families import load_exporter, load_family
from ds_train.family import Family
from ds_train.recipe.option_schema import LoraSection, is_named
from ds_train.recipe.schema import Recipe
from ds_train.trainer.start.damage import check_weights

_KEY = "lora.init_from"


def open_adapters(
    key: str, location: str, exporter: Exporter[Any], base: Weights, ema: bool = False
) -> AdapterSet:
    """`exporter` knows the family's layouts. Of a run, `ema` takes the EMA if there is one."""
    base = without_adapters(base)
    if checkpoint := Checkpoint.find(Path(location)):
        return _of_run(f"{key}: {checkpoint.path}", checkpoint, base, ema)
    key_maps = [replace(exporter, format=each).key_map() for each in exporter.formats]
    file, unused = open_adapter_file(key, location), exporter.recipe.model.init_allow
    return read_adapters(file, f"{key}: {location}", key_maps, base, unused)


def initial_adapters(family: Family[Any], base: Weights) -> AdapterSet:
    recipe = family.recipe
    assert recipe.lora and recipe.lora.init_from
    exporter = replace(load_exporter(recipe, None), family=lambda: family)
    return open_adapters(_KEY, recipe.lora.init_from, exporter, base)


def with_initial_adapters(recipe: Recipe, files: Path | None, resumed: Checkpoint | None) -> Recipe:
    """Its `lora` section states the layers and ranks of `lora.init_from`, so that the run's
    checkpoints do without that file."""
    if (settings := recipe.lora) is None:
        return recipe
    if resumed:
        if not ((stored := resumed.lora) and stored.init_from):
            return recipe
        keys: dict[str, Any] = stored.model_dump(include={"targets", "ranks", "dora"})
    elif settings.init_from:
        with headers_only():
            family = load_family(recipe, files)
        keys = _keys_of_initial_adapters(family, settings)
    else:
        return recipe
    keys["targets"] = tuple(dict.fromkeys([*keys["targets"], *(settings.targets or ())]))
    keys["ranks"] |= {name: n for name, n in settings.ranks.items() if name not in keys["ranks"]}
    keys["dora"] |= settings.dora
    return recipe.model_copy(update={"lora": settings.model_copy(update=keys)})


def _keys_of_initial_adapters(family: Family[Any], settings: LoraSection) -> dict[str, Any]:
    recipe, location = family.recipe, family.recipe.model.init_from
    if location and (run := Checkpoint.find(Path(location))) and run.lora:
        raise UserError(
            f"{_KEY}: model.init_from has adapters too. Name the model under them; or, to keep "
            "both, export that run merged and name the export."
        )
    with torch.device("meta"):
        model = family.build_model()
    shapes = {n: LazyTensor.of(t.shape, t.detach) for n, t in stored_tensors(model).items()}
    adapters, layers = initial_adapters(family, shapes), adaptable_layers(model)
    for layer in adapters.ranks:
        part = family.part_of(f"{layer}.weight")
        if layer not in layers:
            raise UserError(f"{_KEY}: it adapts {layer}, which is no plain linear layer here.")
        if not recipe.optimizer.peak_lr(part) or part in settings.full_parts:
            raise UserError(
                f"{_KEY}: it adapts {layer}. Give '{part}' a learning rate in optimizer.part_lr, "
                "and leave it out of lora.full_parts."
            )
    patterns = _as_patterns(adapters.ranks, layers)
    ranks = {pattern: rank for pattern, rank in patterns.items() if rank != settings.rank}
    return {"targets": [*patterns], "ranks": ranks, "dora": adapters.is_dora}


def _as_patterns(ranks: Mapping[str, int], layers: list[str]) -> dict[str, int]:
    """One stands for a layer in all blocks, where that has the same rank in each."""
    patterns = {}
    for layer, rank in sorted(ranks.items()):
        pattern = re.sub(r"\.\d+\.", ".*.", layer, count=1)
        matches = filter(partial(is_named, pattern=pattern), layers)
        patterns[pattern if all(ranks.get(each) == rank for each in matches) else layer] = rank
    return patterns


def _of_run(name: str, checkpoint: Checkpoint, base: Weights, ema: bool) -> AdapterSet:
    if (settings := checkpoint.lora) is None:
        raise UserError(f"{name} has no adapters, as it was not trained with LoRA.")
    check_weights(checkpoint, needs_base=False)
    weights, manifest = checkpoint.model_weights(ema and checkpoint.has_ema), checkpoint.manifest
    own = {key: weights[key] for key in manifest.trained}
    adapters = AdapterSet.of_run({**base, **own}, settings, ())
    needed = {key: own[key].shape for key in own if not is_adapter(key)}
    for layer in adapters.ranks:
        needed[f"{layer}.weight"] = own[layer + UP].shape[0], own[layer + DOWN].shape[1]
    if unfit := [key for key in needed if key not in base or base[key].shape != needed[key]]:
        raise UserError(f"{name} is of another model: its {unfit[0]} does not fit this one.")
    triggers = recipe_triggers(manifest.recipe)
    return replace(adapters, whole=without_adapters(own), trigger=triggers)


def recipe_triggers(values: Mapping[str, Any]) -> str:
    triggers = (source.get("trigger") for source in values["data"]["sources"])
    return ", ".join(dict.fromkeys(filter(None, triggers)))
