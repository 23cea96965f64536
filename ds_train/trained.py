"""Weights that a command is pointed at: a run, a checkpoint, or a published model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.data.sources import may_be_on_hub
from ds_train.engine.checkpoint import Checkpoint
from ds_train.engine.integrity import check_weights
from ds_train.errors import UserError
from ds_train.families import FAMILIES, recipe_type
from ds_train.pretrained import fetch, read_json
from ds_train.recipe.loading import restore_recipe
from ds_train.recipe.schema import Recipe
from ds_train.recipe.validation import dotted_keys

# The files that describe a published model, and the key under which a recipe's `opens` gets each.
_CONFIGS = {
    "llm_config.json": "llm_config",
    "model_args.json": "model_args",
    "transformer/config.json": "transformer",
}


@dataclass(frozen=True)
class Trained:
    path: Path
    recipe: Recipe
    checkpoint: Checkpoint | None
    has_ema: bool

    @classmethod
    def open(cls, path: Path, overrides: Sequence[str], wants_ema: bool) -> "Trained":
        if checkpoint := Checkpoint.find(path):
            check_weights(checkpoint)
            path, values, has_ema = checkpoint.path, checkpoint.manifest.recipe, checkpoint.has_ema
        else:
            values = _recipe_of_published(path, overrides)
            has_ema = any([*path.glob("ema.safetensors*"), *path.glob("consolidated_ema.*")])
        if wants_ema and not has_ema and path.exists():
            raise UserError(f"--ema: {path} has no EMA. Leave the flag out.")
        recipe = restore_recipe(values, str(path), overrides)
        if checkpoint and any(each.startswith(("model", "family", "lora")) for each in overrides):
            raise UserError(
                "the checkpoint decides the model. Drop the overrides of model, family and lora."
            )
        return cls(path, recipe, checkpoint, has_ema)

    @property
    def files(self) -> Path | None:
        """What the family saved beside the weights."""
        return self.checkpoint.files_for(self.recipe.family) if self.checkpoint else None


def _recipe_of_published(model: Path, overrides: Sequence[str]) -> dict[str, Any]:
    problem = f"{model} is not a checkpoint, or a run folder that has one"
    if not (model.is_dir() or may_be_on_hub(str(model))):
        raise UserError(f"{problem}.")
    folder = fetch(f"{problem}. As a published model", str(model), "config.json", *_CONFIGS)
    config = read_json(file) if (file := folder / "config.json").is_file() else {}
    if any(folder.glob("consolidated*.00-of-01.*")):  # its sizes may be in a pickle alone
        config["model_args"] = {}
    present = [name for name in _CONFIGS if (folder / name).is_file()]
    config |= {_CONFIGS[name]: read_json(folder / name) for name in present}
    if not (families := [name for name in FAMILIES if recipe_type(name).opens(config)]):
        raise UserError(f"{problem}, nor a published model that runs without a recipe.")
    # Where several families share a layout, the keys that are set may tell them apart.
    keys = {override.partition("=")[0] for override in overrides}
    family = min(families, key=lambda name: len(keys - set(dotted_keys(recipe_type(name)))))
    values = recipe_type(family).values_of_published(config)
    values["model"] = values.get("model", {}) | {"init_from": str(model)}
    unused: dict[str, Any] = {"run": {"dir": "."}, "data": {"sources": ["none"]}}
    return values | unused | {"family": family, "train": {"steps": 1, "batch_size": 1}}
