"""Counts, with no GPU, one micro-batch of each full-size recipe on the path that it takes on H100s.

docs/speed.md says how, and what is left out.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.counts.recipes import GPUS
from benchmarks.counts.table import count_all
from ds_train.errors import UserError
from ds_train.processes import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="RECIPE | key=value", help="by default, all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the counts there")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="families at a time")
    parser.add_argument(
        "--check", action="store_true", help="compare small models' counts with the profiler's"
    )
    arguments = parser.parse_intermixed_args()
    overrides = [word for word in arguments.words if "=" in word]
    names = list(dict.fromkeys(word for word in arguments.words if "=" not in word))
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1.")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json takes a file in a folder that exists, not {arguments.json}.")
    if arguments.check:
        from benchmarks.counts.profiled import check

        results = check(names, overrides)
    elif unknown := [name for name in names if name not in GPUS]:
        parser.error(f"{unknown[0]} is not a full-size recipe. They are: {', '.join(GPUS)}.")
    else:
        results = count_all(names or list(GPUS), overrides, arguments.jobs)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
