"""What is done about a damaged checkpoint: it is repaired, set aside, or refused."""

import logging
from pathlib import Path

from ds_train.checkpoint.format import MANIFEST, Checkpoint, Damaged, oldest_first
from ds_train.checkpoint.integrity import damaged_files
from ds_train.distributed.watchdog import Watchdog
from ds_train.errors import UserError
from ds_train.files import unused_path
from ds_train.recipe.schema import Recipe
from ds_train.trainer.start.lora_base import is_base_file, restore_base
from ds_train.trainer.start.weights import initial_files

logger = logging.getLogger(__name__)


def saved_files(
    recipe: Recipe, checkpoint: Checkpoint | None = None, watchdog: Watchdog | None = None
) -> Path | None:
    """The family's files in the checkpoint that the run resumes, or else starts from."""
    if checkpoint:
        return checkpoint.files_for(recipe.family, *recipe.kin)
    if (location := recipe.model.init_from) and (source := Checkpoint.find(Path(location))):
        check_weights(source, watchdog)
    return initial_files(recipe)


def check_weights(
    checkpoint: Checkpoint,
    watchdog: Watchdog | None = None,
    needs_base: bool = True,
    moved_to: str | None = None,
) -> bool:
    """Returns whether the base of a LoRA run is sound too. `moved_to` may hold that base."""
    damaged = _beyond_repair(checkpoint, False, moved_to, watchdog)
    if needed := [name for name in damaged if needs_base or not is_base_file(name)]:
        fix = "Copy it again, or name another checkpoint."
        if all(map(is_base_file, needed)):
            fix = _about_the_base(checkpoint)
        raise UserError(f"{checkpoint.path / needed[0]} is missing or damaged. {fix}")
    return not damaged


def latest_intact(recipe: Recipe, watchdog: Watchdog) -> Checkpoint | None:
    """Damaged ones after it are set aside, but only if there is one to go back to. Collective."""
    folder, damages = recipe.run.path / "checkpoints", {}
    fix = "Restore one, or set run.dir to another folder."
    for name in watchdog.gather([path.name for path in reversed(oldest_first(folder))])[0]:
        try:
            checkpoint = Checkpoint.open(folder / name)
        except Damaged as error:
            watchdog.gather([MANIFEST])  # in step with any rank that could read it
            damages[name] = str(error)
            continue
        damaged = _beyond_repair(checkpoint, True, recipe.model.init_from, watchdog)
        if damaged:
            if not damages and all(map(is_base_file, damaged)):
                fix = _about_the_base(checkpoint)
            damages[name] = f"{checkpoint.path / damaged[0]} is missing or damaged."
            continue
        for other, damage in damages.items() if watchdog.ranks.is_first else ():
            aside = (folder / other).rename(unused_path(folder, "damaged-", f"-{other}"))
            logger.info(f"{damage} That checkpoint is now {aside.name}, and {name} is used.")
        return checkpoint
    if damages:
        raise UserError(f"{next(iter(damages.values()))} No intact checkpoint is left. {fix}")
    return None


def _beyond_repair(
    checkpoint: Checkpoint, with_optimizer: bool, moved_to: str | None, watchdog: Watchdog | None
) -> list[str]:
    share = slice(watchdog.ranks.rank, None, watchdog.ranks.count) if watchdog else slice(None)
    damaged = damaged_files(checkpoint, with_optimizer, share)
    if watchdog:  # the ranks have shared the reading
        damaged = [name for found in watchdog.gather(damaged) for name in found]
    if not (damaged and all(map(is_base_file, damaged))):
        return damaged
    for name in list(damaged) if watchdog is None or watchdog.ranks.is_first else ():
        if not (source := restore_base(checkpoint, name, moved_to)):
            break
        logger.info(f"{checkpoint.path / name} was damaged, and has been restored from {source}.")
        damaged.remove(name)
    return watchdog.gather(damaged)[0] if watchdog else damaged


def _about_the_base(checkpoint: Checkpoint) -> str:
    origin = checkpoint.manifest.origin
    source = origin.location if origin and origin.location else "the model that the run began with"
    return (
        f"It holds the frozen weights, which could not be restored from {source}. Name a copy of "
        "that in model.init_from. The adapters are intact, for 'ds-train export --adapter'."
    )
