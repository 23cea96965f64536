"""What `ds-train export` asks of a family. It needs no model, and no more files than it copies."""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from ds_train.checkpoint.description import DESCRIPTION, Description, for_sampling
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.export.key_map import KeyMap
from ds_train.checkpoint.lora import Adapter, stored_adapters
from ds_train.checkpoint.weights import Weights
from ds_train.errors import UserError
from ds_train.recipe.family_schema import Tower
from ds_train.recipe.names import split_revision
from ds_train.recipe.option_schema import ExportFormat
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
        if description := self.description(out):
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

    def write_adapters(
        self, adapters: Mapping[str, Adapter], whole: Weights, base: str, out: ExportFolder
    ) -> None:
        """In peft's files. Both are named as in the layout. The scale is a part of the values."""
        ranks = {layer: len(adapter.down) for layer, adapter in adapters.items()}
        ((usual, _),) = Counter(ranks.values()).most_common(1)
        unusual = {re.escape(layer): rank for layer, rank in ranks.items() if rank != usual}
        name, revision = split_revision(base)
        config = {
            "peft_type": "LORA",
            "base_model_name_or_path": name,
            **revision,
            "target_modules": list(adapters),
            "modules_to_save": sorted({name.rpartition(".")[0] for name in whole}) or None,
            "r": usual,
            "lora_alpha": usual,
            "rank_pattern": unusual,
            "alpha_pattern": unusual,
        }
        out.json("adapter_config.json", config)
        prefix = "base_model.model."
        tensors = stored_adapters(adapters, prefix) | {prefix + n: t for n, t in whole.items()}
        out.safetensors("adapter_model.safetensors", tensors)

    def family_or_note(self, out: ExportFolder) -> Any:
        try:
            return self.family()
        except UserError as error:
            if not self.is_published:
                raise
            out.notes.append(f"It has no tokenizer. {error}")
            return None
