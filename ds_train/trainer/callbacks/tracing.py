"""Records the steps that `profile` names, as a Chrome trace for each chosen rank."""

import atexit
from collections.abc import Callable
from contextlib import ExitStack

from torch.profiler import ProfilerActivity, profile, record_function

from ds_train.distributed.watch import Watch
from ds_train.files import replacing
from ds_train.recipe.schema import Recipe
from ds_train.trainer.callbacks.meter import Meter


class Tracer:
    """Its methods are collective: ranks that are not traced wait while a trace is written."""

    def __init__(
        self, recipe: Recipe, to_run: range, watch: Watch, meter: Meter, say: Callable[[str], None]
    ) -> None:
        self._settings, self._folder = recipe.profile, recipe.run.path / "profile"
        self._watch, self._meter, self._say = watch, meter, say
        self._window = range(0)
        self._traced: list[int] = []
        self._profiler: profile | None = None
        self._step_span = ExitStack()
        if settings := self._settings:
            self._window = range(settings.start, settings.start + settings.steps)
            if to_run and not any(step in to_run for step in self._window):
                say(
                    f"No trace will be written: profile.start is {settings.start:,}, and steps "
                    f"{to_run[0]:,} to {to_run[-1]:,} remain."
                )

    def begin_step(self, step: int) -> None:
        if step not in self._window:
            self.finish()
        else:
            if not self._traced:
                self._start()
            self._traced.append(step)
            self._step_span.close()
            self._step_span.enter_context(record_function(f"step {step}"))

    def finish(self) -> None:
        """Writes what has been recorded, if anything."""
        if not self._traced:
            return
        self._step_span.close()
        steps = f"steps-{self._traced[0]}-{self._traced[-1]}"
        path = self._folder / f"{steps}-rank-{self._watch.ranks.rank}.json.gz"
        self._watch.enter("writing a trace", is_timed=False)
        with self._meter.paused("trace"):
            if self._profiler:
                atexit.unregister(self._profiler.stop)
                self._profiler.stop()
                with replacing(path) as scratch:
                    self._profiler.export_chrome_trace(str(scratch))
            paths = self._watch.gather(str(path) if self._profiler else None)
        self._traced, self._profiler = [], None
        self._say(f"Traced {', '.join(filter(None, paths))}, for Perfetto to open.")

    def _start(self) -> None:
        settings, ranks = self._settings, self._watch.ranks
        assert settings
        with self._meter.paused("trace"):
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
            self._watch.gather(None)
