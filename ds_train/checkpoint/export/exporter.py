"""What `ds-train export` asks of a family. It needs no model, and no more files than it copies."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from ds_train.checkpoint.adapters.files import CONFIG_KEY, PEFT_CONFIG, PEFT_FILE, PEFT_PREFIX
from ds_train.checkpoint.adapters.writing import LayoutAdapters
from ds_train.checkpoint.description import DESCRIPTION, Description, for_sampling
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.key_map import KeyMap
from ds_train.checkpoint.weights import Weights
from ds_train.errors import UserError
from ds_train.recipe.family_schema import Tower
from ds_train.recipe.option_schema import COMFYUI, ExportFormat
from ds_train.recipe.schema import Recipe

RecipeT = TypeVar("RecipeT", bound=Recipe)


@dataclass
class Exporter(Generic[RecipeT]):
    """As it is, it serves a family from outside: the model's own names, and its saved files."""

    formats: ClassVar[tuple[ExportFormat, ...]] = ("upstream",)
    parts_in_adapters: ClassVar[tuple[str, ...]] = ()
    """Parts that an adapter file can also hold whole."""
    publishes_ema: ClassVar[bool] = False

    recipe: RecipeT
    format: ExportFormat
    family: Callable[[], Any]
    """Loads it, with its tokenizer, which a published folder may lack."""
    files: Path | None
    """What the family saved in the checkpoint."""
    base: str | None
    """The published model that the weights are, or descend from."""
    is_published: bool
    """Whether they are that model's own. It may then lack a tokenizer or an encoder."""
    ema: Weights | None = None
    """The EMA beside the raw weights that are exported, for a layout that holds both."""

    def check(self) -> None:
        """Raises `UserError` if the format cannot describe this model."""

    def published_weights(self, location: str, ema: bool) -> Weights:
        return self.family().published_weights(location, ema)

    def key_map(self) -> KeyMap:
        return KeyMap()

    def write_model(self, weights: Weights, out: ExportFolder) -> None:
        self.write(weights, out)
        if self.format != COMFYUI and (description := self.description(out)):
            out.json(DESCRIPTION, description.model_dump())

    def write(self, weights: Weights, out: ExportFolder) -> None:
        if self.files:
            weights_and_index = shutil.ignore_patterns("model*.safetensors*")  # of an export
            shutil.copytree(self.files, out.path, ignore=weights_and_index, dirs_exist_ok=True)
        out.sharded("model.safetensors", weights)

    def description(self, out: ExportFolder) -> Description | None:
        """For the export that `write` has made, which needs none of the models it began with."""
        values = for_sampling(self.recipe.model_dump(mode="json"))
        for key, section in self.recipe.model:
            if isinstance(section, Tower):
                values["model"][key]["path"] = None
        return Description(recipe=values)

    def write_adapters(self, adapters: LayoutAdapters, base: str, out: ExportFolder) -> None:
        """In peft's files."""
        config = adapters.peft_config(base)
        if out.is_one_file:
            out = out.with_metadata({CONFIG_KEY: json.dumps(config)})
            out.notes.append(f"peft itself needs an {PEFT_CONFIG} too: for that, name a folder.")
        else:
            out.json(PEFT_CONFIG, config)
        out.safetensors(PEFT_FILE, adapters.for_peft(PEFT_PREFIX))

    def family_or_note(self, out: ExportFolder) -> Any:
        try:
            return self.family()
        except UserError as error:
            if not self.is_published:
                raise
            out.notes.append(f"It has no tokenizer. {error}")
            return None
