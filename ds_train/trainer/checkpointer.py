"""Takes a run's checkpoints: those that are due, and the last one of a run that fails."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ds_train.checkpoint.format import Manifest, checkpoint_path
from ds_train.checkpoint.tensor_file import Entry
from ds_train.checkpoint.weights import Weights
from ds_train.distributed.state import ShardedState
from ds_train.distributed.watchdog import Watchdog
from ds_train.trainer.run import Run
from ds_train.trainer.start.resume import source_records
from ds_train.trainer.writer import CheckpointWriter

T = TypeVar("T")


class Checkpointer:
    def __init__(
        self, run: Run, state: ShardedState, watchdog: Watchdog, has_room_for_timed: bool
    ) -> None:
        """Collective. Saving is not, so that it works while a collective hangs."""
        recipe, start = run.recipe, run.start
        self._settings, self._progress = recipe.checkpoint, start.progress
        self._state, self._watchdog, self._lease = state, watchdog, run.lease
        self.folder = recipe.run.path / "checkpoints"
        self.writer = CheckpointWriter(self.folder, watchdog, run.family.save_files)
        self.saved_step, self.has_room_for_timed = start.progress.step, has_room_for_timed
        self._has_failed_in_an_update = False
        published = start.published_base()
        self._unsaved = set(published.tensors if published else ())
        base = sorted(state.frozen - self._unsaved) if recipe.lora else []
        self._manifest = Manifest(
            version=4 if state.reference else 3 if published else 2 if base else 1,
            base=base,
            published_base=published,
            defaults=start.defaults,
            revisions=dict(run.revisions),
            origin=start.origin,
            encoders=start.encoders,
            changes=start.changes,
            progress=start.progress,
            recipe=start.recipe,
            sources=source_records(run.data.sources),
            adam_steps={},
            loss_scaler={},
            shapes=state.shapes,
            trained=state.trained,
            kinds=list(state.kinds),
            slices=self._saved(state.slice_table()),
        )

    @property
    def path(self) -> Path:
        """Of the current step's checkpoint."""
        return checkpoint_path(self.folder, self._progress.step)

    def keep_originals(self, source: Weights) -> None:
        """Checkpoints hold a quantized base unquantized, and `source` may not outlast the start."""
        if self._manifest.base:
            held = self._state.slices_to_save("weights")
            entries = {name: Entry.of(each.values) for name, each in held.items()}
            entries |= self._state.originals_to_save(source)
            self.writer.stage_base({n: entries[n] for n in self._manifest.base if n in entries})

    def save(self, fields: Mapping[str, Any]) -> bool:
        """Once the one before is finished. Returns whether training may go on meanwhile."""
        self._check_lease()
        with self._state.updates.lock:
            return self._start(fields, copies=self._settings.background)

    def after_failure(self) -> None:
        """On the rank that has failed. Returns once all ranks have saved, or one could not."""
        if not (self.writer.error or self._progress.step == 0 or self.path.exists()):
            self._has_failed_in_an_update = self._state.updates.is_updating
            self._watchdog.rescue()

    def rescue(self, fields: Callable[[], Mapping[str, Any]]) -> bool:
        """In a thread of every rank. Returns whether it has saved a step.

        No rank can pass the step at which another has stopped, as an update follows collectives.
        """
        watchdog, lock = self._watchdog, self._state.updates.lock
        self._check_lease()
        if self.writer.error:
            raise self.writer.error
        own = [self._progress.step, self._has_failed_in_an_update]
        steps, failures = zip(*watchdog.gather(own, "last steps"), strict=True)
        is_new = False
        if not any(failures):
            while self._progress.step < max(steps):
                time.sleep(0.01)
            lock.acquire()  # for good, so that the state stays that of this step
            is_new = len(set(watchdog.gather(self._progress.step, "held steps"))) == 1
        is_new = is_new and self.saved_step < self._progress.step
        if is_new:
            self.writer.wait()
            self._start(fields(), copies=False)
        self.writer.wait()
        return is_new

    def _start(self, fields: Mapping[str, Any], copies: bool) -> bool:
        state, self.saved_step = self._state, self._progress.step
        of_this_step = {
            "progress": self._progress,
            "adam_steps": state.adam_steps(),
            "loss_scaler": state.loss_scaler(),
            **fields,
        }
        manifest = self._manifest.model_copy(update=of_this_step)
        slices = {kind: self._saved(state.slices_to_save(kind)) for kind in state.kinds}
        return self.writer.start(manifest, slices, state.frozen, state.updates.reading(), copies)

    def _saved(self, by_name: Mapping[str, T]) -> dict[str, T]:
        return {name: value for name, value in by_name.items() if name not in self._unsaved}

    def _check_lease(self) -> None:
        if self._lease:
            self._lease.check()
