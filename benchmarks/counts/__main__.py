"""Counts, with no GPU, one micro-batch of each full-size recipe on the path that it takes on H100s.

docs/speed.md says how, and what is left out.
"""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.counts.recipes import GPUS, count_recipes
from ds_train.errors import UserError
from ds_train.processes import usable_cores

COLUMNS = ("tokens", "kernels", "host_waits", "other_traffic_gb", "matmul_tflop")


def row(name: str, cells: Sequence[str], end: str) -> str:
    return f"{name:<18}{''.join(f'{cell:>18}' for cell in cells)}  {end}"


def count_group(names: Sequence[str], overrides: Sequence[str]) -> dict[str, Any]:
    results = {}
    for name, result in count_recipes(names, overrides):
        settings = result["settings"]
        path = "{} GPU(s), {}, recomputes {full} fully and {selective} selectively of {of}".format(
            settings["gpus"],
            "compiled" if settings["compile"] else "eager",
            **settings["recomputed_blocks"],
        )
        print(row(name, [f"{result[key]:,}" for key in COLUMNS], path), flush=True)
        results[name] = result
    return results


def count_all(names: Sequence[str], overrides: Sequence[str], jobs: int) -> dict[str, Any]:
    groups: dict[str, list[str]] = {}
    for name in names:  # MODUS has BAGEL's blocks, so one process compiles them for both
        groups.setdefault(name.partition("/")[0].replace("modus", "bagel"), []).append(name)
    print(row("recipe", COLUMNS, "path"), flush=True)
    work, results = partial(count_group, overrides=overrides), {}
    if len(groups) == 1:
        return work(names)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, max_tasks_per_child=1) as pool:
        for found in pool.map(work, sorted(groups.values(), key=len, reverse=True)):
            results |= found
    return {name: results[name] for name in names}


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
