"""Takes a run's checkpoints: those that are due, and the last one of a run that fails."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ds_train.checkpoint.format import Manifest, checkpoint_path
from ds_train.checkpoint.revisions import Revisions
from ds_train.data.dataset import IndexedSource
from ds_train.distributed.state import ShardedState
from ds_train.distributed.watch import Watch
from ds_train.family import Family
from ds_train.trainer.callbacks.saving import Saver
from ds_train.trainer.lease import Lease
from ds_train.trainer.resume import source_records
from ds_train.trainer.start import Start


class Checkpointer:
    def __init__(
        self,
        family: Family[Any],
        start: Start,
        revisions: Revisions,
        sources: Sequence[IndexedSource],
        state: ShardedState,
        watch: Watch,
        lease: Lease | None,
        on_saved: Callable[[Path], None],
    ) -> None:
        """Collective. Saving is not, so that it works while a collective hangs."""
        self._settings, self._progress = family.recipe.checkpoint, start.progress
        self._state, self._watch, self._lease = state, watch, lease
        self._folder = family.recipe.run.path / "checkpoints"
        self.saver = Saver(self._folder, watch, family.save_files, on_saved)
        self.saved_step = start.progress.step
        self._has_failed_in_an_update = False
        base = sorted(state.frozen) if family.recipe.lora else []
        self._manifest = Manifest(
            version=2 if base else 1,
            base=base,
            defaults=start.defaults,
            revisions=dict(revisions),
            origin=start.origin,
            encoders=start.encoders,
            changes=start.changes,
            progress=start.progress,
            recipe=start.recipe,
            sources=source_records(sources),
            adam_steps={},
            loss_scaler={},
            shapes=state.shapes,
            trained=state.trained,
            kinds=list(state.kinds),
            slices=state.slices(),
        )

    @property
    def path(self) -> Path:
        """Of the current step's checkpoint."""
        return checkpoint_path(self._folder, self._progress.step)

    def save(self, owes_validation: bool) -> None:
        self.saver.finish()
        self._check_lease()
        with self._state.updates.lock:
            goes_on = self._start(owes_validation, copies=self._settings.background)
        if not goes_on:
            self.saver.finish()

    def after_failure(self) -> None:
        """On the rank that has failed. Returns once all ranks have saved, or one could not."""
        if not (self.saver.error or self._progress.step == 0 or self.path.exists()):
            self._has_failed_in_an_update = self._state.updates.is_updating
            self._watch.rescue()

    def rescue(self, owes_validation: Callable[[], bool]) -> bool:
        """In a thread of every rank. Returns whether it has saved a step.

        No rank can pass the step at which another has stopped, as an update follows collectives.
        """
        watch, lock = self._watch, self._state.updates.lock
        self._check_lease()
        if self.saver.error:
            raise self.saver.error
        own = [self._progress.step, self._has_failed_in_an_update]
        steps, failures = zip(*watch.gather(own, "last steps"), strict=True)
        is_new = False
        if not any(failures):
            while self._progress.step < max(steps):
                time.sleep(0.01)
            lock.acquire()  # for good, so that the state stays that of this step
            is_new = len(set(watch.gather(self._progress.step, "held steps"))) == 1
        is_new = is_new and self.saved_step < self._progress.step
        if is_new:
            self.saver.wait()
            self._start(owes_validation(), copies=False)
        self.saver.wait()
        return is_new

    def _start(self, owes_validation: bool, copies: bool) -> bool:
        state, self.saved_step = self._state, self._progress.step
        of_this_step = {
            "progress": self._progress,
            "adam_steps": state.adam_steps(),
            "loss_scaler": state.loss_scaler(),
            "owes_validation": owes_validation,
        }
        manifest = self._manifest.model_copy(update=of_this_step)
        pieces = {kind: state.pieces_to_save(kind) for kind in state.kinds}
        return self.saver.start(manifest, pieces, state.frozen, state.updates.reading(), copies)

    def _check_lease(self) -> None:
        if self._lease:
            self._lease.check()
