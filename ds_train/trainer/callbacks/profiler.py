"""Records the steps that `profile` names, as a Chrome trace for each chosen rank."""

import atexit
import logging
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch.profiler import ProfilerActivity, profile, record_function

from ds_train.checkpoint.format import Checkpoint
from ds_train.errors import UserError
from ds_train.family import Family
from ds_train.files import replacing
from ds_train.trainer.callback import Callback

logger = logging.getLogger(__name__)
if TYPE_CHECKING:
    from ds_train.trainer.trainer import Trainer


class Profiler(Callback):
    """Ranks that are not traced wait while a trace is written."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self._settings, to_run = trainer.recipe.profile, trainer.steps_to_run
        self._window = range(0)
        self._traced: list[int] = []
        self._profiler: profile | None = None
        self._step_span = ExitStack()
        if settings := self._settings:
            self._window = range(settings.start, settings.start + settings.steps)
            if to_run and not any(step in to_run for step in self._window):
                logger.info(
                    f"No trace will be written: profile.start is {settings.start:,}, and steps "
                    f"{to_run[0]:,} to {to_run[-1]:,} remain."
                )

    @staticmethod
    def check(family: Family[Any], resumed: Checkpoint | None, num_ranks: int) -> None:
        settings = family.recipe.profile
        if settings and (rank := max(settings.ranks)) >= num_ranks:
            raise UserError(
                f"profile.ranks: there is no rank {rank} among {num_ranks}. They count from 0."
            )

    def before_step(self) -> None:
        if (step := self.trainer.progress.step + 1) not in self._window:
            self._write()
            return
        if not self._traced:
            self._start()
        self._traced.append(step)
        self._step_span.close()
        self._step_span.enter_context(record_function(f"step {step}"))

    def after_last_step(self) -> None:
        self._write()

    def _start(self) -> None:
        settings, ranks = self._settings, self.trainer.ranks
        assert settings
        with self.trainer.clock.paused("trace"):
            if ranks.rank in settings.ranks:
                on_gpu = [ProfilerActivity.CUDA] if ranks.device.type == "cuda" else []
                self._profiler = profile(
                    activities=[ProfilerActivity.CPU, *on_gpu],
                    record_shapes=settings.details,
                    profile_memory=settings.details,
                    with_stack=settings.details,
                )
                self._profiler.start()
                atexit.register(self._profiler.stop)  # or a run that fails would crash as it exits
            self.trainer.watchdog.gather(None)

    def _write(self) -> None:
        """Writes what has been recorded, if anything."""
        if not self._traced:
            return
        self._step_span.close()
        steps = f"steps-{self._traced[0]}-{self._traced[-1]}"
        name = f"{steps}-rank-{self.trainer.ranks.rank}.json.gz"
        path = self.trainer.recipe.run.path / "profile" / name
        self.trainer.watchdog.enter("writing a trace", is_timed=False)
        with self.trainer.clock.paused("trace"):
            if self._profiler:
                atexit.unregister(self._profiler.stop)
                self._profiler.stop()
                with replacing(path) as scratch:
                    self._profiler.export_chrome_trace(str(scratch))
            paths = self.trainer.watchdog.gather(str(path) if self._profiler else None)
        self._traced, self._profiler = [], None
        logger.info(f"Traced {', '.join(filter(None, paths))}, for Perfetto to open.")
