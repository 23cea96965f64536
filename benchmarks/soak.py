"""Kills a run of two ranks again and again, then compares it bit for bit with an unbroken one."""

import argparse
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from commands import DS_TRAIN, new_folder, read_lines, timed

from ds_train.checkpoint.format import Checkpoint

MOMENTS = ("starting", "training", "training", "saving", "saving")
VICTIMS = ("rank 0", "rank 1", "everything")
STEPS_PER_KILL, SECONDS_TO_END = 10, 60
SETTINGS = ["checkpoint={every: 3, keep: 2}", "log.every=1", "sample.prompts=[]", "ema.decay=0.9"]


def logged_steps(run: Path) -> int:
    file = run / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def is_saving(run: Path) -> bool:
    """A checkpoint that is being removed is hidden too, but has its checksums."""
    folders = run.glob("checkpoints/.step-*.partial")
    return any(not (folder / "checksums.json").exists() for folder in folders)


def kill_once(command: list[str], run: Path, moment: str, victim: str, rng: random.Random) -> None:
    goal = logged_steps(run) + rng.randrange(1, STEPS_PER_KILL - 3)
    with (run.parent / "killed.log").open("a") as log:
        job = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def wait_for(condition: Callable[[], bool]) -> None:
        while not condition():
            if job.poll() is not None:
                sys.exit(f"The run ended by itself, with status {job.returncode}. See {log.name}.")
            time.sleep(0.002)

    wait_for(lambda: len(job.children()) == 2)
    if moment != "starting":
        wait_for(lambda: logged_steps(run) >= goal)
    if moment == "saving":
        wait_for(lambda: is_saving(run))
    time.sleep(rng.uniform(0, {"starting": 8, "training": 0.15, "saving": 0.02}[moment]))
    processes = [job, *job.children(recursive=True)]
    ranks = sorted(job.children(), key=lambda rank: rank.pid)
    for process in processes if victim == "everything" else [ranks[int(victim[-1])]]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    if left := psutil.wait_procs(processes, SECONDS_TO_END)[1]:
        sys.exit(f"{len(left)} process(es) outlived the kill of {victim} while {moment}.")


def differences(first: Path, second: Path) -> list[str]:
    ours, theirs = Checkpoint.find(first), Checkpoint.find(second)
    found = [
        f"{kind} of {name}"
        for kind in ours.manifest.kinds
        for name, tensor in ours.read(kind).items()
        if not tensor.read().equal(theirs.read(kind)[name].read())
    ]
    curves = [
        [line["loss"] for line in read_lines(run / "metrics.jsonl")] for run in (first, second)
    ]
    return found + ["the logged losses"] * (curves[0] != curves[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="bagel/tiny")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default="runs/benchmark-soak")
    arguments = parser.parse_args()
    started, work, rng = time.monotonic(), new_folder(arguments.work), random.Random(arguments.seed)
    steps, run = STEPS_PER_KILL * arguments.kills, work / "killed"
    command = [*DS_TRAIN, "train", arguments.recipe, "--nproc=2", f"train.steps={steps}", *SETTINGS]
    timed(*command, f"run.dir={work / 'unbroken'}", quiet=True)

    tally = Counter()
    for number in range(1, arguments.kills + 1):
        moment, victim = rng.choice(MOMENTS), rng.choice(VICTIMS)
        kill_once([*command, f"run.dir={run}"], run, moment, victim, rng)
        tally.update(
            [moment, victim, *["half-written"] * (moment != "starting" and is_saving(run))]
        )
        print(
            f"kill {number}: {victim}, while {moment}, after step {logged_steps(run)}", flush=True
        )
    timed(*command, f"run.dir={run}", quiet=True)

    found = differences(run, work / "unbroken")
    print(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    print(f"after {steps} steps and {time.monotonic() - started:.0f} s, different: {found or None}")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
