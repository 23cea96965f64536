"""The disk space that a run's checkpoints will take."""

import math
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from ds_train.checkpoint.format import Progress, oldest_first
from ds_train.data.planner import Planner
from ds_train.distributed.layout.workload import first_steps
from ds_train.files import disk_space
from ds_train.recipe.schema import Recipe


def free_bytes(path: Path) -> float:
    total, free = disk_space(path)
    return free if total else math.inf  # a mounted object store may have no size


@dataclass(frozen=True)
class DiskEstimate:
    recipe: Recipe
    each: int
    """The bytes of one checkpoint."""
    shared: int
    """Those of a LoRA run's base, which each start writes once."""
    remaining: int
    """The checkpoints that are still to be written, but for the timed ones and the best."""
    existing: int
    has_best: bool
    free: float

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        num_trained: int,
        frozen_bytes: int,
        planner: Planner,
        progress: Progress,
        last_step: int,
    ) -> "DiskEstimate":
        each = num_trained * 4 * (3 if recipe.ema.decay is None else 4)
        if recipe.preference:  # the reference, in the model's precision
            each += num_trained * (2 if recipe.train.precision in ("bf16", "fp16") else 4)
        shared = frozen_bytes if recipe.lora else 0
        remaining = _num_checkpoints(recipe, planner, progress.step, last_step)
        return cls(
            recipe,
            each + frozen_bytes - shared,
            shared,
            remaining,
            len(oldest_first(recipe.run.path / "checkpoints")),
            recipe.has_validation_data and 0 < recipe.validation.every < last_step,
            free_bytes(recipe.run.path),
        )

    def count(self, keep: int | None) -> int:
        """The most that this start adds. An older one goes only once the next is complete."""
        if not self.remaining:
            return 0
        written = self.remaining + self.has_best
        if keep is None:
            return written
        return min(written, max(keep + self.has_best - self.existing, 0) + 1)

    def total(self, keep: int | None) -> int:
        return self.count(keep) * self.each + self.shared if self.remaining else 0

    @property
    def has_timed(self) -> bool:
        """Timed checkpoints must not take the room of those that the recipe asks for."""
        settings = self.recipe.checkpoint
        is_additional = settings.keep is None and settings.keep_timed is not None
        return not is_additional or self.total(None) + self._timed * self.each <= self.free

    @property
    def _timed(self) -> int:
        return (self.recipe.checkpoint.keep_timed or 0) + 1

    def describe(self) -> str:
        settings = self.recipe.checkpoint
        text = f"{self.count(settings.keep):,} checkpoint(s) of {decimal(self.each)}"
        if self.shared:
            text += f" and a base of {decimal(self.shared)}"
        text += f" take {decimal(self.total(settings.keep))}"
        if settings.every_minutes and settings.keep is None:
            if settings.keep_timed is None:
                text += f", and one more every {settings.every_minutes:g} minutes"
            elif self.has_timed:
                text += f", and timed ones up to {decimal(self._timed * self.each)}"
            else:
                text += ", which leaves no room for timed ones"
        return text if self.free == math.inf else f"{text}; {decimal(int(self.free))} is free"

    @property
    def refusal(self) -> str | None:
        if self.total(self.recipe.checkpoint.keep) <= self.free:
            return None
        fitting = [keep for keep in range(2, 11) if self.total(keep) <= self.free]
        fewer = f"Set checkpoint.keep={fitting[-1]}, or put" if fitting else "Make room, or put"
        return (
            f"run.dir: the checkpoints do not fit in {self.recipe.run.dir}: {self.describe()}. "
            f"{fewer} run.dir on a larger disk."
        )


def _num_checkpoints(recipe: Recipe, planner: Planner, step: int, last_step: int) -> int:
    if last_step <= step:
        return 0

    def multiples(every: int) -> int:
        """Before the last step, which is saved in any case."""
        return (last_step - 1) // every - step // every if every else 0

    own, jobs = recipe.checkpoint.every, recipe.evaluation and recipe.evaluation.every
    count = multiples(own) + multiples(jobs or 0) - multiples(math.lcm(own, jobs or 0))
    if every_epochs := recipe.checkpoint.every_epochs:
        plans = list(first_steps(planner, recipe.train))
        per_step = (sum(plans[-1].cursors) - plans[-1].mandatory_draws) / len(plans)
        epochs = (last_step - 1 - step) * per_step / planner.epoch_size
        count = max(count, int(epochs / every_epochs))  # the two kinds may coincide
    return min(count + 1, last_step - step)
