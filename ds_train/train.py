"""One rank: deepspeed --hostfile H --module ds_train.train --recipe RECIPE [key=value ...]"""

import argparse
import itertools
import os
from collections.abc import Sequence

from ds_train.commands.train.command import run_rank
from ds_train.commands.train.preflight import preflight
from ds_train.errors import without_traceback
from ds_train.processes import set_default_environment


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
