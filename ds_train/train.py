"""One rank: deepspeed --hostfile H --module ds_train.train --recipe RECIPE [key=value ...]"""

import argparse
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from ds_train.commands.preflight import preflight
from ds_train.errors import without_traceback
from ds_train.launchers import find_launchers
from ds_train.processes import is_launched, local_environments
from ds_train.recipe.schema import Recipe
from ds_train.recipe.zero import ZeroConfig
from ds_train.startup import importing, set_default_environment


def run_rank(recipe: Recipe, zero: ZeroConfig, name: str) -> None:
    if not is_launched():
        os.environ.update(local_environments(1)[0])
    launchers = find_launchers()

    with importing():
        import torch

        if not torch.cuda.is_available():
            os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed warns of finding no GPU

        from ds_train.distributed.ranks import Ranks
        from ds_train.distributed.watch import Watch
        from ds_train.trainer.loop import train
        from ds_train.trainer.session import Session

    with Watch(Ranks.from_environment(), recipe.run, launchers) as watch:
        train(Session(recipe, zero, watch, Path(name).expanduser()))


def _overrides_in_environment() -> list[str]:
    """launch/multinode.sh passes them so, as DeepSpeed's launcher logs its arguments."""
    names = (f"DS_TRAIN_OVERRIDE_{number}" for number in itertools.count())
    return [os.environ.pop(name) for name in itertools.takewhile(os.environ.__contains__, names)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="ds_train.train", description=__doc__)
    parser.add_argument("--recipe", required=True, help="a YAML file, or a bundled recipe's name")
    parser.add_argument("--local_rank", "--local-rank", help="set by the launcher")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args(argv)
    overrides = [*_overrides_in_environment(), *arguments.overrides]
    set_default_environment()
    with without_traceback():
        run_rank(*preflight(arguments.recipe, overrides), arguments.recipe)


if __name__ == "__main__":
    main()
