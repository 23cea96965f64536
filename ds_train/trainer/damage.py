"""What is done about a damaged checkpoint: it is repaired, set aside, or refused."""

from collections.abc import Callable
from pathlib import Path

from ds_train import terminal
from ds_train.checkpoint.format import MANIFEST, Checkpoint, Damaged, oldest_first
from ds_train.distributed.integrity import damaged_files
from ds_train.distributed.watch import Watch
from ds_train.errors import UserError
from ds_train.files import unused_path
from ds_train.recipe.schema import Recipe
from ds_train.trainer.initial import initial_files
from ds_train.trainer.lora_base import is_base_file, restore_base

Say = Callable[[str], None]


def saved_files(
    recipe: Recipe, checkpoint: Checkpoint | None = None, watch: Watch | None = None
) -> Path | None:
    """The family's files in the checkpoint that the run resumes, or else starts from."""
    if checkpoint:
        return checkpoint.files_for(recipe.family, *recipe.kin)
    if (location := recipe.model.init_from) and (source := Checkpoint.find(Path(location))):
        check_weights(source, watch)
    return initial_files(recipe)


def check_weights(
    checkpoint: Checkpoint,
    watch: Watch | None = None,
    needs_base: bool = True,
    moved_to: str | None = None,
) -> bool:
    """Returns whether the base of a LoRA run is sound too. `moved_to` may hold that base."""
    damaged = _beyond_repair(checkpoint, False, moved_to, watch, terminal.say)
    if needed := [name for name in damaged if needs_base or not is_base_file(name)]:
        fix = "Copy it again, or name another checkpoint."
        if all(map(is_base_file, needed)):
            fix = _about_the_base(checkpoint)
        raise UserError(f"{checkpoint.path / needed[0]} is missing or damaged. {fix}")
    return not damaged


def latest_whole(recipe: Recipe, watch: Watch, say: Say) -> Checkpoint | None:
    """Damaged ones after it are set aside, but only if there is one to go back to. Collective."""
    folder, damages = recipe.run.path / "checkpoints", {}
    fix = "Restore one, or set run.dir to another folder."
    for name in watch.gather([path.name for path in reversed(oldest_first(folder))])[0]:
        try:
            checkpoint = Checkpoint.open(folder / name)
        except Damaged as error:
            watch.gather([MANIFEST])  # in step with any rank that could read it
            damages[name] = str(error)
            continue
        damaged = _beyond_repair(checkpoint, True, recipe.model.init_from, watch, say)
        if damaged:
            if not damages and all(map(is_base_file, damaged)):
                fix = _about_the_base(checkpoint)
            damages[name] = f"{checkpoint.path / damaged[0]} is missing or damaged."
            continue
        for other, damage in damages.items() if watch.ranks.is_first else ():
            aside = (folder / other).rename(unused_path(folder, "damaged-", f"-{other}"))
            say(f"{damage} That checkpoint is now {aside.name}, and {name} is used.")
        return checkpoint
    if damages:
        raise UserError(f"{next(iter(damages.values()))} No whole checkpoint is left. {fix}")
    return None


def _beyond_repair(
    checkpoint: Checkpoint, with_moments: bool, moved_to: str | None, watch: Watch | None, say: Say
) -> list[str]:
    damaged = damaged_files(checkpoint, with_moments, watch)
    if not (damaged and all(map(is_base_file, damaged))):
        return damaged
    for name in list(damaged) if watch is None or watch.ranks.is_first else ():
        if not (source := restore_base(checkpoint, name, moved_to)):
            break
        say(f"{checkpoint.path / name} was damaged, and has been restored from {source}.")
        damaged.remove(name)
    return watch.gather(damaged)[0] if watch else damaged


def _about_the_base(checkpoint: Checkpoint) -> str:
    origin = checkpoint.manifest.origin
    source = origin.location if origin and origin.location else "the model that the run began with"
    return (
        f"It holds the frozen weights, which could not be restored from {source}. Name a copy of "
        "that in model.init_from. The adapters are whole, for 'ds-train export --adapter'."
    )
