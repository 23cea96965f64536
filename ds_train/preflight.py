"""Everything that can be checked before a model or a rank starts. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path

from ds_train.data.sources import check_source, may_be_on_hub
from ds_train.errors import UserError
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.schema import Recipe
from ds_train.recipe.zero import ZeroConfig, load_zero_config


def preflight(name: str, overrides: Sequence[str]) -> tuple[Recipe, ZeroConfig]:
    recipe = load_recipe(name, overrides)
    zero = load_zero_config(recipe, name)
    for source in recipe.data.sources:
        check_source(source)
    for held_out in recipe.validation.sources:
        try:
            check_source(held_out)
        except UserError as error:
            raise UserError(str(error).replace("data.sources", "validation.sources", 1)) from None
    location = recipe.model.init_from
    is_resuming = any(recipe.run.path.glob("checkpoints/step-*"))
    if location and not (is_resuming or Path(location).exists() or may_be_on_hub(location)):
        raise UserError(f"model.init_from: {location} does not exist (looking from {Path.cwd()}).")
    return recipe, zero
