"""The table of families. Entries are imported on use, so that checking a recipe loads no torch."""

import pkgutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ds_train.errors import UserError, suggest
from ds_train.processes import look_in_working_folder
from ds_train.recipe.loading import Draft
from ds_train.recipe.option_schema import ExportFormat
from ds_train.recipe.schema import Recipe

if TYPE_CHECKING:
    from ds_train.checkpoint.export.exporter import Exporter
    from ds_train.family import Family


class _Entry(NamedTuple):
    """Classes in this package, as `module:attribute`."""

    recipe: str
    family: str
    exporter: str = "unified.export:UnifiedExporter"


FAMILIES = {
    "lumina": _Entry(
        "lumina.recipe:LuminaRecipe", "lumina.family:Lumina", "lumina.export:LuminaExporter"
    ),
    "nanovlm": _Entry(
        "nanovlm.recipe:NanoVlmRecipe", "nanovlm.family:NanoVlm", "nanovlm.export:NanoVlmExporter"
    ),
    "llada2": _Entry(
        "llada2.recipe:Llada2Recipe", "llada2.family:Llada2", "llada2.export:Llada2Exporter"
    ),
    "bagel": _Entry("unified.recipe:BagelRecipe", "unified.bagel:Bagel"),
    "llada_o": _Entry("unified.recipe.llada_o:LladaORecipe", "unified.llada_o:LladaO"),
    "modus": _Entry("unified.modus.recipe:ModusRecipe", "unified.modus.family:Modus"),
}


def recipe_type(name: str) -> type[Recipe]:
    if name in FAMILIES:
        return _bundled(FAMILIES[name].recipe)
    return _own_family(name).recipe_type


def load_exporter(
    recipe: Recipe,
    files: Path | None,
    base: str | None = None,
    format: ExportFormat = "upstream",
    is_published: bool = False,
) -> "Exporter[Any]":
    """It loads the family only when it needs it. The arguments are the exporter's fields."""
    from ds_train.checkpoint.export.exporter import Exporter

    name, family = recipe.family, partial(load_family, recipe, files, is_training=False)
    kind = _bundled(FAMILIES[name].exporter) if name in FAMILIES else Exporter
    return kind(recipe, format, family, files, base, is_published)


def load_recipe(
    name: str, overrides: Sequence[str] = (), defaults: Mapping[str, Sequence[str]] | None = None
) -> Recipe:
    """`name` is a path or a bundled recipe's name; each override reads `dotted.key=YAML`.

    `defaults` holds overrides for single bundled recipes, and under "" for the schema.
    """
    return Draft.of_file(name, overrides, defaults).finish(recipe_type)


def restore_recipe(values: Mapping[str, Any], name: str, overrides: Sequence[str] = ()) -> Recipe:
    """The recipe that a checkpoint holds."""
    return Draft.of_values(values, name, overrides).finish(recipe_type)


def load_family(
    recipe: Recipe, files: Path | None = None, is_training: bool = True
) -> "Family[Any]":
    """`files` is the folder in which a checkpoint keeps what the family saved."""
    recipe, name = recipe.completed(), recipe.family
    kind = _bundled(FAMILIES[name].family) if name in FAMILIES else _own_family(name)
    family = kind(recipe) if is_training else kind.for_inference(recipe)
    family.load_files(files)
    if recipe.preference and is_training:
        return _bundled("preference:PreferenceFamily")(family)
    return family


def _bundled(name: str) -> Any:
    return pkgutil.resolve_name(f"{__name__}.{name}")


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
