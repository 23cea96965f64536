"""Weights that a command is pointed at: a run, a checkpoint, or a published model."""

import math
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.checkpoint.adapters.files import holds_adapters
from ds_train.checkpoint.average import mean_weights
from ds_train.checkpoint.description import Description, read_description
from ds_train.checkpoint.export.exporter import Exporter
from ds_train.checkpoint.format import Checkpoint, Origin
from ds_train.checkpoint.lora import AdapterSet
from ds_train.checkpoint.origin import origin_of
from ds_train.checkpoint.pretrained import find_files, read_config, replaced_models
from ds_train.checkpoint.revisions import commit_of, resolve
from ds_train.checkpoint.weights import Weights
from ds_train.data.sources.kind import check_location, may_be_on_hub
from ds_train.errors import UserError
from ds_train.families import FAMILIES, load_exporter, recipe_type, restore_recipe
from ds_train.family import Family
from ds_train.recipe.loading import values_of_overrides
from ds_train.recipe.names import HubName
from ds_train.recipe.option_schema import ExportFormat, LoraSection
from ds_train.recipe.schema import Recipe
from ds_train.recipe.validation import dotted_keys
from ds_train.trainer.start.adapters import open_adapters
from ds_train.trainer.start.damage import check_weights
from ds_train.trainer.start.published_base import with_published_base
from ds_train.trainer.start.weights import files_of_export

# The files that describe a published model, and the key under which a recipe's `opens` gets each.
_CONFIGS = {
    "llm_config.json": "llm_config",
    "model_args.json": "model_args",
    "transformer/config.json": "transformer",
}
_EMA_FILES = ("ema[.-]*safetensors*", "consolidated_ema.*")
_UNUSED = {"run": {"dir": "."}, "train": {"steps": 1, "batch_size": 1}}


class LoraChoice(NamedTuple):
    """A command's --lora and --strength."""

    location: str | None = None
    strength: float = 1.0
    """Of that adapter, or else of a LoRA run's own."""


class Merged(NamedTuple):
    weights: Weights
    trigger: str = ""
    """That of the adapter of --lora."""


@dataclass(frozen=True)
class Trained:
    path: Path
    recipe: Recipe
    checkpoint: Checkpoint | None
    has_ema: bool
    origin: Origin
    is_export: bool = False
    has_sound_base: bool = True
    averaged: Sequence[Checkpoint] = ()
    """Those whose mean stands for `checkpoint`."""
    lora: LoraChoice = LoraChoice()  # noqa: RUF009 (it is a tuple)

    @classmethod
    def open(
        cls, path: Path, overrides: Sequence[str], wants_ema: bool, needs_base: bool = True
    ) -> "Trained":
        if any(each.startswith("lora") for each in overrides):
            raise UserError("overrides of lora are for training. Name an adapter with --lora.")
        if checkpoint := Checkpoint.find(path):
            trained = cls._of_checkpoint(checkpoint, overrides, needs_base)
        else:
            trained = cls._of_published(path, overrides)
        if wants_ema and not trained.has_ema:
            raise UserError(f"--ema: {trained.path} has no EMA. Leave the flag out.")
        return trained

    @property
    def name(self) -> str:
        steps = ", ".join(str(each.manifest.progress.step) for each in self.averaged)
        return f"{self.path.parent} (the mean of steps {steps})" if steps else str(self.path)

    def averaging(self, checkpoints: Sequence[Checkpoint]) -> "Trained":
        for checkpoint in checkpoints:
            check_weights(checkpoint)
        has_ema = all(each.has_ema for each in checkpoints)
        if self.has_ema and not has_ema:
            raise UserError("--average: the earlier checkpoints have no EMA. Ask for fewer.")
        return replace(self, averaged=checkpoints)

    def with_lora(self, choice: LoraChoice) -> "Trained":
        own = self.checkpoint and self.checkpoint.lora
        if not math.isfinite(choice.strength):
            raise UserError(f"--strength should be a number, but is {choice.strength}.")
        if choice.location:
            check_location("--lora", choice.location, may_be_file=True)
            if run := Checkpoint.find(Path(choice.location)):  # which may go on, and save another
                choice = choice._replace(location=str(run.path))
        elif choice.strength != 1 and not own:
            raise UserError(f"--strength: {self.path} has no adapters. Name some with --lora.")
        elif choice.strength != 1 and own and own.full_parts:
            raise UserError(
                f"--strength: {self.path} has trained '{own.full_parts[0]}' in full. Name the "
                "model that it started from, and the run with --lora."
            )
        return replace(self, lora=choice)

    def exporter(self, format: ExportFormat = "upstream") -> Exporter[Any]:
        is_published = self.checkpoint is None
        return load_exporter(self.recipe, self.files, self.origin.published, format, is_published)

    def merged(self, ema: bool, published: Callable[[str, bool], Weights]) -> Merged:
        """With all adapters merged. `published` opens a model that is no checkpoint."""
        base = self.base_weights(ema, published)
        if not self.lora.location:
            return Merged(base)
        adapters = self.given_adapters(base)
        return Merged(adapters.merged_into(base), adapters.trigger)

    @property
    def quantized_lora(self) -> LoraSection | None:
        """That of a run on a quantized base, which may be all that its GPU can hold."""
        settings = self.recipe.lora if self.checkpoint else None
        is_alone = not (self.lora.location or self.averaged)
        return settings if settings and settings.quantize and is_alone else None

    def unmerged(self, ema: bool) -> Weights:
        """A LoRA run's base, and its adapters at their strength."""
        assert self.checkpoint and self.recipe.lora
        weights, settings = self.with_base(self.checkpoint).model_weights(ema), self.recipe.lora
        if self.lora.strength == 1:
            return weights
        adapters = AdapterSet.of_run(weights, settings).scaled(self.lora.strength, weights)
        return weights | adapters.as_parameters(weights, settings)

    def base_weights(self, ema: bool, published: Callable[[str, bool], Weights]) -> Weights:
        """Those weights, but for the adapters of --lora."""
        if self.checkpoint is None:
            return published(str(self.recipe.model.init_from), ema)
        strength = 1.0 if self.lora.location else self.lora.strength
        whole = map(self.with_base, self.averaged or [self.checkpoint])
        models = [checkpoint.merged_weights(ema, strength) for checkpoint in whole]
        return mean_weights(models) if self.averaged else models[0]

    def given_adapters(self, base: Weights) -> AdapterSet:
        """Those of --lora, at their strength."""
        adapters = open_adapters("--lora", str(self.lora.location), self.exporter(), base, ema=True)
        return adapters.scaled(self.lora.strength, base)

    def with_base(self, checkpoint: Checkpoint) -> Checkpoint:
        return with_published_base(checkpoint, self.recipe.model.init_from)

    def uses_ema(self, wish: bool | None) -> bool:
        """By default the EMA if there is one, and of an export what was exported."""
        return self.has_ema and not self.is_export if wish is None else wish

    def check_encoders(self, overrides: Sequence[str], family: Callable[[], Family[Any]]) -> None:
        """Files may have been replaced at the run's paths. An override names others by choice."""
        then = self.checkpoint.manifest.encoders if self.checkpoint else None
        if not then or any(each.startswith("encoders") for each in overrides):
            return
        now = {}
        with suppress(UserError):  # whoever needs a missing encoder reports it
            now = family().encoder_identities()
        if other := replaced_models(then, now):
            raise UserError(
                f"{other[0]} is not the one that {self.path} was trained with. Name that, or on "
                "purpose another, with encoders.text.path=... or encoders.vae.path=..."
            )

    @property
    def files(self) -> Path | None:
        """What the family saved beside the weights."""
        if self.checkpoint:
            return self.checkpoint.files_for(self.recipe.family)
        return files_of_export(self.recipe)

    @classmethod
    def _of_checkpoint(
        cls, checkpoint: Checkpoint, overrides: Sequence[str], needs_base: bool
    ) -> "Trained":
        fixed = [each for each in overrides if each.startswith(("model", "family"))]
        fixed = [each for each in fixed if not each.startswith("model.init_allow=")]
        if any(not each.startswith("model.init_from=") for each in fixed):
            raise UserError(
                "the checkpoint decides the model. Drop the overrides of model and family."
            )
        recipe = restore_recipe(checkpoint.manifest.recipe, str(checkpoint.path), overrides)
        origin, moved_to = origin_of(recipe, checkpoint), recipe.model.init_from if fixed else None
        if moved_to:  # whoever relies on its weights compares them
            moved = origin_of(recipe, None)
            origin = moved.model_copy(update={"ema": origin.ema, "is_complete": False})
        is_sound = check_weights(checkpoint, needs_base=needs_base, moved_to=moved_to)
        has_ema = checkpoint.has_ema
        return cls(checkpoint.path, recipe, checkpoint, has_ema, origin, has_sound_base=is_sound)

    @classmethod
    def _of_published(cls, path: Path, overrides: Sequence[str]) -> "Trained":
        problem = f"{path} is not a checkpoint, or a run folder that has one"
        if (path.exists() or may_be_on_hub(str(path))) and holds_adapters(str(path)):
            raise UserError(
                f"{path} is an adapter, and no whole model. Name the model that it was trained on, "
                f"and add --lora {shlex.quote(str(path))}."
            )
        if not (path.is_dir() or may_be_on_hub(str(path))):
            raise UserError(f"{problem}.")
        key, stated = f"{problem}. As a published model", values_of_overrides(overrides)
        model = stated["model"] if isinstance(stated.get("model"), dict) else {}
        location = _pinned(str(path), model.get("revision"))
        if description := read_description(key, location):
            values = _values_of_export(path, description, stated.get("family"))
        else:
            configs = Path(str(model.get("init_config") or location)).expanduser()
            values = _values_of_published(_read_configs(key, str(configs)), overrides)
        if not values:
            raise UserError(
                f"{problem}, nor a published model that runs without a recipe. If it holds a "
                "unified model's weights alone, name their configs with model.init_config."
            )
        values["model"] = values.get("model", {}) | {"init_from": location}
        values["data"] = values.get("data", {}) | {"sources": ["builtin:none"]}
        recipe = resolve(restore_recipe(values | _UNUSED, str(path), overrides)).recipe
        has_ema = bool(find_files(key, location, *_EMA_FILES))
        return cls(path, recipe, None, has_ema, origin_of(recipe, None), description is not None)


def _pinned(location: str, revision: Any) -> str:
    if (name := HubName.of(location)) is None:
        return location
    name = name._replace(revision=str(revision) if revision else name.revision)
    return str(name._replace(revision=commit_of(name) or name.revision))


def _values_of_export(path: Path, description: Description, stated_family: Any) -> dict[str, Any]:
    family = description.recipe.get("family")
    if family not in FAMILIES and not stated_family:  # naming it imports it
        raise UserError(
            f"{path} is of the family '{family}'. If you trust it, add family={family}."
        )
    return description.recipe


def _read_configs(key: str, location: str) -> dict[str, Any]:
    names = find_files(key, location, *_CONFIGS)
    config = {_CONFIGS[name]: read_config(key, location, name) for name in names}
    if find_files(key, location, "consolidated*.00-of-01.*"):  # its sizes may be in a pickle alone
        config.setdefault("model_args", {})
    # Beside those files a config.json says nothing more, and BAGEL's was not valid JSON.
    if not config and find_files(key, location, "config.json"):
        return read_config(key, location)
    return config


def _values_of_published(config: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Empty if no family opens it."""
    if not (families := [name for name in FAMILIES if recipe_type(name).opens(config)]):
        return {}
    # Where several families share a layout, the keys that are set may tell them apart.
    keys = {override.partition("=")[0] for override in overrides}
    family = min(families, key=lambda name: len(keys - set(dotted_keys(recipe_type(name)))))
    return recipe_type(family).values_of_published(config) | {"family": family}
