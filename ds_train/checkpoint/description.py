"""`ds_train.json`: what ds_train must know of its own export, and the published files cannot say.

Imports no torch.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from ds_train.checkpoint.pretrained import find_files, read_config
from ds_train.errors import UserError
from ds_train.recipe.data_schema import DataSection
from ds_train.recipe.schema import Recipe

DESCRIPTION = "ds_train.json"
DESCRIPTION_VERSION = 1
_OF_TRAINING = Recipe.model_fields.keys() - {"family", "model", "data", "sample"}
_LEFT_OUT = {
    "data": DataSection.model_fields.keys(),
    "model": {"init_from", "init_config", "init_ema", "init_allow", "backbone", "tokenizer"},
    "sample": {"prompts", "images", "conditions"},
}


class Description(BaseModel):
    version: int = DESCRIPTION_VERSION
    recipe: dict[str, Any]
    """The keys that define the model, and how it is sampled."""
    architecture: dict[str, Any] = {}
    """The family's own facts."""


def for_sampling(values: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's values without those of training, which may name private data and programs."""
    return {
        name: _without(value, _LEFT_OUT.get(name, ()))
        for name, value in values.items()
        if name not in _OF_TRAINING
    }


def read_description(key: str, location: str) -> Description | None:
    """None for a model that ds_train did not export."""
    if not find_files(key, location, DESCRIPTION):
        return None
    values = read_config(key, location, DESCRIPTION)
    if isinstance(version := values.get("version"), int) and version > DESCRIPTION_VERSION:
        raise UserError(f"{key}: {location} has export format {version}. Upgrade ds_train.")
    try:
        description = Description.model_validate(values)
    except ValidationError:
        raise UserError(f"{key}: the {DESCRIPTION} of {location} is damaged.") from None
    # The file may be a stranger's, so it gets no more say than an export of ours would have.
    description.recipe = for_sampling(description.recipe)
    return description


def _without(value: Any, keys: Any) -> Any:
    """Only the user can allow a model's own code to run."""
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if key not in keys and key != "trust_remote_code")
    return {key: _without(value[key], ()) for key in kept}
