"""Where the time of the speed cases goes on a CPU, and how much arithmetic each side does.

It profiles the encoders and both passes of the same steps, without the engine or the optimizer.
"""

import itertools
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed import sizes, texts
from benchmarks.speed.__main__ import share_settings
from benchmarks.speed.baselines import engine, lumina, nanovlm, unified
from benchmarks.speed.baselines.loop import Baseline
from benchmarks.speed.cases import CASES, Commands
from benchmarks.speed.recipes import Recipes
from ds_train.distributed.devices import reuse_freed_memory
from ds_train.families import load_family, load_recipe

STEPS = 4
BASELINES = {
    "lumina": lumina.Lumina,
    "lumina-cached": lumina.Lumina,
    "nanovlm": nanovlm.SmolVlm,
    "unified": unified.Unified,
}
KINDS = {"attention": "attention", "mm": "matmuls", "conv": "matmuls"}  # by a part of the name


@cache  # both Lumina cases have one baseline
def profile(kind: type[Baseline], command: tuple[str, ...]) -> str:
    (recipe,) = (part for part in command if part.endswith(".yaml"))
    side = kind(load_family(load_recipe(recipe, ["data.workers=0"])))

    def batches() -> list[object]:
        return [step.batch for step in itertools.islice(side.steps(), STEPS)]

    def run(batches: list[object]) -> None:
        for batch in batches:
            side.model.zero_grad()
            sum(side.losses(batch)).backward()

    counted, timed = batches(), batches()  # a baseline may take its batch apart
    with FlopCounterMode(display=False) as counter:  # which also warms up
        run(counted)
    with torch.profiler.profile() as profiler:
        run(timed)
    times = Counter[str]()
    for event in profiler.key_averages():
        times[kind_of(event.key)] += event.self_cpu_time_total
    counts = counter.get_flop_counts()["Global"]
    flops = sum(count for name, count in counts.items() if kind_of(str(name)) == "matmuls")
    shares = ", ".join(f"{name} {time / times.total():.0%}" for name, time in times.most_common())
    return f"{shares}; {flops / STEPS / 1e9:.1f} GFLOP of matmuls a step"


def kind_of(operation: str) -> str:
    return next((kind for part, kind in KINDS.items() if part in operation), "other")


def main() -> None:
    reuse_freed_memory()  # or page faults would be counted as the kernels' time
    with tempfile.TemporaryDirectory() as folder:
        share_settings(work := Path(folder), threads=1)
        commands = Commands(Recipes(work, sizes.CPU, texts.generate_rows()), [])
        for name, baseline in BASELINES.items():
            sides = CASES[name].sides(commands)
            print(f"{name}, ours: {profile(engine.Bare, sides.ours)}", flush=True)
            print(f"{name}, baseline: {profile(baseline, sides.baseline)}", flush=True)


if __name__ == "__main__":
    main()
