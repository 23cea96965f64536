"""Follows a run back, through the runs that started from one another, to its first weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ds_train.checkpoint.format import Checkpoint, Origin
from ds_train.errors import UserError
from ds_train.recipe.option_schema import LoraSection
from ds_train.recipe.schema import Recipe


def origin_of(recipe: Recipe, checkpoint: Checkpoint | None) -> Origin:
    """Of the run that wrote `checkpoint`, or else of a new run."""
    if checkpoint:
        return _recorded(checkpoint, frozenset())
    return _named_by(recipe.model.model_dump(), recipe.lora, frozenset())


def _recorded(checkpoint: Checkpoint, seen: frozenset[Path]) -> Origin:
    """Where a checkpoint has no such record, its recipe is the best that is known."""
    manifest, seen = checkpoint.manifest, seen | {checkpoint.path.resolve()}
    if manifest.origin:
        return manifest.origin
    model = manifest.recipe["model"]
    try:
        return _named_by(model, checkpoint.lora, seen)
    except UserError:  # a checkpoint stands on its own, whatever has become of the run before it
        return Origin(location=model["init_from"], ema=model["init_ema"], published=None)


def _named_by(model: Mapping[str, Any], lora: LoraSection | None, seen: frozenset[Path]) -> Origin:
    location, ema = model["init_from"], model["init_ema"]
    if not (parent := Checkpoint.find(Path(location)) if location else None):
        return Origin(location=location, ema=ema, published=location)
    if parent.path.resolve() in seen:
        return Origin(location=None, ema=False, published=None)
    earlier = _recorded(parent, seen)
    if lora and lora.continues(parent.lora):  # those adapters' base is the base of these
        return earlier
    return Origin(location=str(parent.path.resolve()), ema=ema, published=earlier.published)
