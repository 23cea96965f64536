"""Opens a run on one rank: its folder, its checkpoint, its family and its data."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ds_train.checkpoint.format import Checkpoint, oldest_first
from ds_train.checkpoint.revisions import Revisions
from ds_train.distributed import devices
from ds_train.distributed.watchdog import Watchdog
from ds_train.families import load_family
from ds_train.family import Family
from ds_train.nn.attention.packed import check_attention
from ds_train.recipe.schema import Recipe
from ds_train.recipe.train_schema import Precision
from ds_train.recipe.zero.config import ZeroConfig
from ds_train.trainer.data import TrainingData
from ds_train.trainer.lease import Lease
from ds_train.trainer.run_folder import check_run_folder, claim_run_folder
from ds_train.trainer.start.adapters import with_initial_adapters
from ds_train.trainer.start.damage import latest_intact, saved_files
from ds_train.trainer.start.point import StartingPoint, resolve_alike


@dataclass(frozen=True)
class Run:
    """What is settled before any device memory is taken."""

    recipe: Recipe
    """With its Hub names pinned to the commits in `revisions`."""
    revisions: Revisions
    zero: ZeroConfig
    precision: Precision
    family: Family[Any]
    files: Path | None
    """From which the family was loaded."""
    data: TrainingData
    start: StartingPoint
    last_step: int
    lease: Lease | None
    """On the first rank."""

    @classmethod
    def open(
        cls,
        recipe: Recipe,
        zero: ZeroConfig,
        watchdog: Watchdog,
        checks: Sequence[Callable[[Family[Any], Checkpoint | None, int], None]],
    ) -> Self:
        """A new run's folder is made only once the `checks` have passed. Collective."""
        ranks = watchdog.ranks
        precision = zero.precision(devices.default_precision(ranks.device))
        zero.for_deepspeed(precision, ranks.count, ranks.per_host)  # for its refusals
        check_attention(recipe.train.attention, ranks.device, devices.DTYPES[precision])
        check_run_folder(recipe.run.path)

        watchdog.enter("checking the checkpoint and the model's files", is_timed=False)
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the loader forks
        is_resuming = any(watchdog.gather(bool(oldest_first(recipe.run.path / "checkpoints"))))
        lease = claim_run_folder(recipe, watchdog) if is_resuming else None
        checkpoint = latest_intact(recipe, watchdog)
        recipe, revisions = resolve_alike(recipe, checkpoint, watchdog)
        files = saved_files(recipe, checkpoint, watchdog)
        recipe = with_initial_adapters(recipe, files, checkpoint)
        family = load_family(recipe, files)
        for check in checks if ranks.is_first else ():
            check(family, checkpoint, ranks.count)
        if not is_resuming:
            lease = claim_run_folder(recipe, watchdog)

        watchdog.enter("indexing the data", is_timed=False)
        data = TrainingData(family, watchdog, checkpoint is not None)
        start = StartingPoint(family, data.sources, data.planner, checkpoint)
        start.fetch()
        cursors, step, mandatory_draws = start.progress.place
        last_step = data.planner.last_step(step, cursors, mandatory_draws)
        zero = replace(zero, recipe=recipe)
        return cls(recipe, revisions, zero, precision, family, files, data, start, last_step, lease)
