"""Trains as one rank. PyTorch and DeepSpeed are imported only once the recipe has been accepted."""

import os
from pathlib import Path

from ds_train.distributed.launch import find_launchers, is_launched, local_environments
from ds_train.processes import importing
from ds_train.recipe.schema import Recipe
from ds_train.recipe.zero.config import ZeroConfig
from ds_train.terminal import log_to_terminal


def run_rank(recipe: Recipe, zero: ZeroConfig, name: str) -> None:
    if not is_launched():
        os.environ.update(local_environments(1)[0])
    log_to_terminal(is_first_rank=os.environ["RANK"] == "0")
    launchers = find_launchers()

    with importing():
        import torch

        if not torch.cuda.is_available():
            os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed warns of finding no GPU

        from ds_train.commands.train.callbacks import CALLBACKS
        from ds_train.distributed.ranks import Ranks
        from ds_train.distributed.watchdog import Watchdog
        from ds_train.trainer.build import build_trainer
        from ds_train.trainer.run import Run

    with Watchdog(Ranks.from_environment(), recipe.run, launchers) as watchdog:
        run = Run.open(recipe, zero, watchdog, [callback.check for callback in CALLBACKS])
        build_trainer(run, watchdog, Path(name).expanduser()).fit(CALLBACKS)
