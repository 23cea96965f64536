"""The table of families. Entries are imported on use, so that checking a recipe loads no torch."""

import pkgutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ds_train.errors import UserError, suggest
from ds_train.recipe.schema import Recipe

if TYPE_CHECKING:
    from ds_train.family import Family


class _Entry(NamedTuple):
    recipe: str
    family: str


FAMILIES = {
    "lumina": _Entry(
        "ds_train.families.lumina.recipe:LuminaRecipe", "ds_train.families.lumina.family:Lumina"
    ),
    "nanovlm": _Entry(
        "ds_train.families.nanovlm.recipe:NanoVlmRecipe", "ds_train.families.nanovlm.family:NanoVlm"
    ),
    "llada2": _Entry(
        "ds_train.families.llada2.recipe:Llada2Recipe", "ds_train.families.llada2.family:Llada2"
    ),
    "bagel": _Entry(
        "ds_train.families.unified.recipe:BagelRecipe", "ds_train.families.unified.bagel:Bagel"
    ),
    "llada_o": _Entry(
        "ds_train.families.unified.recipe:LladaORecipe", "ds_train.families.unified.llada_o:LladaO"
    ),
    "modus": _Entry(
        "ds_train.families.modus.recipe:ModusRecipe", "ds_train.families.modus.family:Modus"
    ),
}


def recipe_type(name: str) -> type[Recipe]:
    if name in FAMILIES:
        return pkgutil.resolve_name(FAMILIES[name].recipe)
    return _own_family(name).recipe_type


def load_family(
    recipe: Recipe, files: Path | None = None, is_training: bool = True
) -> "Family[Any]":
    """`files` is the folder in which a checkpoint keeps what the family saved."""
    if recipe.family in FAMILIES:
        family = pkgutil.resolve_name(FAMILIES[recipe.family].family)(recipe)
    else:
        family = _own_family(recipe.family)(recipe)
    family.is_training = is_training
    family.load_files(files)
    return family


def look_in_working_folder() -> None:
    """The deepspeed launcher finds modules there, so `ds-train` does too."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _own_family(name: str) -> "type[Family[Any]]":
    if ":" not in name:
        raise UserError(
            f"unknown family '{name}'. {suggest(name, FAMILIES)} "
            "For your own, write module:attribute."
        )
    from ds_train.family import Family

    look_in_working_folder()
    try:
        family = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"family '{name}' cannot be imported: {error}.") from None
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise UserError(f"family '{name}' is not a subclass of ds_train.family.Family.")
    return family
