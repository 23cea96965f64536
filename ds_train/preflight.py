"""Everything that can be checked before a model or a rank starts. Imports no torch."""

import re
from collections.abc import Sequence
from pathlib import Path

from ds_train.data.sources import check_source
from ds_train.errors import UserError
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.schema import Recipe
from ds_train.recipe.zero import ZeroConfig, load_zero_config


def preflight(name: str, overrides: Sequence[str]) -> tuple[Recipe, ZeroConfig]:
    recipe = load_recipe(name, overrides)
    zero = load_zero_config(recipe, name)
    for source in recipe.data.sources:
        check_source(source.path)
    location = recipe.model.init_from
    is_resuming = any(recipe.run.path.glob("checkpoints/step-*"))
    if location and not (is_resuming or Path(location).exists() or _may_be_on_hub(location)):
        raise UserError(f"model.init_from: {location} does not exist (looking from {Path.cwd()}).")
    return recipe, zero


def _may_be_on_hub(location: str) -> bool:
    is_owner_and_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", location)
    return bool(is_owner_and_name) and not Path(location).parent.is_dir()
