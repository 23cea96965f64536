"""Everything that can be checked before a model or a rank starts. Imports no torch."""

import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from ds_train.checkpoint.migrate import (
    DEFAULTS_VERSION,
    KOHYA_FOLDERS_SINCE,
    PREFERENCE_FOLDERS_SINCE,
    defaults_version,
    former_defaults,
    stored_paths,
    with_former_behaviour,
)
from ds_train.data.kohya.sources import with_kohya_subsets
from ds_train.data.source_kinds import check_source, unranked
from ds_train.data.sources.kind import check_location
from ds_train.errors import SourceError, UserError
from ds_train.families import load_recipe
from ds_train.recipe.option_schema import PLACEHOLDER
from ds_train.recipe.schema import Recipe
from ds_train.recipe.zero.config import ZeroConfig, load_zero_config
from ds_train.redaction import hidden_keys, without_secrets


def preflight(name: str, overrides: Sequence[str]) -> tuple[Recipe, ZeroConfig]:
    recipe = load_recipe(name, overrides)
    if (version := defaults_version(recipe.run.path)) < DEFAULTS_VERSION:
        recipe = load_recipe(name, overrides, former_defaults(version))
        recipe = with_former_behaviour(recipe, version)
    if key := next(hidden_keys(recipe.model_dump(mode="json")), None):
        raise UserError(
            f"{name}: a stored recipe holds no secrets, so {key} is incomplete. Start the run with "
            f"its original command, or add {key}=... to this one."
        )
    recipe = with_kohya_subsets(recipe, detects=version >= KOHYA_FOLDERS_SINCE)
    if version < PREFERENCE_FOLDERS_SINCE:
        recipe = recipe.with_sources_replaced(lambda source: [unranked(source)])
    zero = load_zero_config(recipe, name)
    stored = set(map(without_secrets, stored_paths(recipe.run.path)))

    def is_new(path: str) -> bool:
        return without_secrets(path) not in stored

    for source in recipe.data.sources:
        check_source(source, is_new=is_new(source.path))
    for each in recipe.validation.sources:
        try:
            check_source(each, is_new=is_new(each.path))
        except SourceError as error:
            raise SourceError(error.problem, "validation.sources") from None
    if not any(recipe.run.path.glob("checkpoints/step-*")):
        check_location("model.init_from", recipe.model.init_from)
        check_location(
            "lora.init_from", recipe.lora.init_from if recipe.lora else None, may_be_file=True
        )
    if recipe.evaluation:
        _check_program(recipe.evaluation.filled(run=recipe.run.path.absolute())[0])
    # By its metadata, as any folder named wandb can be imported, and it leaves such folders.
    if recipe.log.wandb and not any(metadata.distributions(name="wandb")):
        raise UserError("log.wandb: Weights & Biases is not installed. Run: pip install wandb")
    return zero.recipe, zero


def _check_program(program: str) -> None:
    if shutil.which(program) or PLACEHOLDER.search(program):
        return
    if Path(program).is_file():
        fix = "Give a path to it, such as ./NAME, and make it executable"
        fix += ", or put its interpreter before it."
    elif " " in program:
        program = f"{program.split()[0]} ..."
        fix = "No shell reads the command, so give each word as an item: [python, score.py]."
    else:
        fix = f"It is neither on the PATH nor a file (looking from {Path.cwd()})."
    raise UserError(f"evaluation.command: '{program}' cannot be run. {fix}")
