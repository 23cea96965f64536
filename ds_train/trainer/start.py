"""Where a run begins: at its checkpoint, or at its initial weights."""

from collections.abc import Callable
from typing import Any

from ds_train.checkpoint.format import Checkpoint, Progress
from ds_train.checkpoint.migrate import DEFAULTS_VERSION
from ds_train.checkpoint.weights import stored_parameters
from ds_train.distributed import internals
from ds_train.distributed.internals import Engine
from ds_train.distributed.state import ShardedState
from ds_train.errors import UserError
from ds_train.family import Family
from ds_train.trainer.feed import Feed
from ds_train.trainer.initial import initial_weights, open_init_from, with_backbones
from ds_train.trainer.resume import check_resume

Say = Callable[[str], None]


class Start:
    """It refuses what it can, and fetches what it needs, before the model is built."""

    def __init__(self, family: Family[Any], feed: Feed, checkpoint: Checkpoint | None) -> None:
        self._family, self._checkpoint = family, checkpoint
        self.defaults = checkpoint.manifest.defaults if checkpoint else DEFAULTS_VERSION
        if checkpoint is None:
            self.progress = Progress(cursors=feed.planner.start)
            self._given = open_init_from(family)
            self._backbones = family.backbones() if self._given is None else {}
            return
        self._changes = check_resume(checkpoint, family.recipe, feed.sources)
        self.progress = checkpoint.manifest.progress
        if self._changes.restarts_data:
            self.progress.cursors, self.progress.mandatory_draws = feed.planner.start, 0
            self.progress.by_source = [(0, 0)] * len(feed.sources)

    def load(self, engine: Engine, state: ShardedState, say: Say) -> None:
        if self._checkpoint:
            self._restore(self._checkpoint, engine, state, say)
            return
        parameters = stored_parameters(engine.module)
        weights = initial_weights(self._family, self._given, state.shapes, parameters, say)
        state.load("weights", with_backbones(weights, self._backbones, say))
        if self._family.recipe.lora and self._given is None:
            untrained = [n for n in state.frozen if not n.startswith(tuple(self._backbones))]
            if untrained:
                say(
                    f"Warning: {len(untrained)} frozen tensor(s), such as {min(untrained)}, keep "
                    "their first values. Set model.init_from, or lora.full_parts."
                )

    def _restore(
        self, checkpoint: Checkpoint, engine: Engine, state: ShardedState, say: Say
    ) -> None:
        manifest = checkpoint.manifest
        if manifest.shapes != state.shapes:
            name, _ = min(manifest.shapes.items() ^ state.shapes.items())
            then, now = (shapes.get(name, "absent") for shapes in (manifest.shapes, state.shapes))
            raise UserError(
                f"{checkpoint.path} is of another model: {name} differs ({then} there, {now} now). "
                "Restore the recipe, or set run.dir to another folder."
            )
        say(f"Resuming from {checkpoint.path}")
        if self._family.recipe.model.init_from:
            say("  model.init_from is not read again; it applies to a new run.dir")
        for change in self._changes.lines:
            say(f"  changed {change}")
        if self._changes.restarts_data:
            say("  the data starts again from its beginning")
        for kind in state.kinds:
            state.load(kind, checkpoint.read(kind))
        state.restore_adam_steps(manifest.adam_steps)
        internals.restore_loss_scaler(engine, manifest.loss_scaler)
