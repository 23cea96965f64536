"""Counts each family in a process of its own, and prints a row for each recipe."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from benchmarks.counts.recipes import count_recipes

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
