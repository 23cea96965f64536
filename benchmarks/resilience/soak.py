"""Breaks a run of two ranks again and again, then compares it bit for bit with an unbroken one.

It fills a small disk of its own, which it mounts in a private namespace (Linux, with `unshare`).
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed
from ds_train.checkpoint.format import Checkpoint
from ds_train.data.sources.builtin.scenes import scene_shards

FAULTS = ("kill", "kill", "worker", "shard", "disk")
MOMENTS = ("starting", "training", "training", "saving", "saving")
VICTIMS = ("rank 0", "rank 1", "everything")
STEPS_PER_FAULT, SECONDS_TO_END = 10, 90
SETTINGS = ["checkpoint={every: 3, keep: 2}", "log.every=1", "sample.prompts=[]", "ema.decay=0.9"]
SETTINGS += ["data.workers=1", "log.peak_tflops=1"]


def logged_steps(run: Path) -> int:
    file = run / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def is_saving(run: Path) -> bool:
    """A checkpoint that is being removed is hidden too, but has its checksums."""
    folders = run.glob("checkpoints/.step-*.partial")
    return any(not (folder / "checksums.json").exists() for folder in folders)


@dataclass
class Attempt:
    """One start of the run, which a fault ends. Each method returns what it did."""

    command: list[str]
    run: Path
    shards: Path
    log: Path
    rng: random.Random

    def __post_init__(self) -> None:
        self.goal = logged_steps(self.run) + self.rng.randrange(1, STEPS_PER_FAULT - 3)
        with self.log.open("a") as log:
            self.job = psutil.Popen(self.command, stdout=log, stderr=subprocess.STDOUT)
        self.wait_for(lambda: len(self.job.children()) == 2)

    def kill(self) -> list[str]:
        moment, victim = self.rng.choice(MOMENTS), self.rng.choice(VICTIMS)
        if moment != "starting":
            self.wait_for_training()
        if moment == "saving":
            self.wait_for(lambda: is_saving(self.run))
        time.sleep(self.rng.uniform(0, {"starting": 8, "training": 0.15, "saving": 0.02}[moment]))
        everyone, ranks = self.processes(), sorted(self.job.children(), key=lambda rank: rank.pid)
        for process in everyone if victim == "everything" else [ranks[int(victim[-1])]]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait_for_the_end(everyone)
        is_half_written = moment != "starting" and is_saving(self.run)
        return [f"kill while {moment}", *(["half-written"] if is_half_written else [])]

    def worker(self) -> list[str]:
        self.wait_for_training()
        everyone = self.processes()
        self.rng.choice(self.rng.choice(self.job.children()).children()).kill()
        self.wait_for_the_end(everyone, must_have_saved=True)
        return ["worker"]

    def shard(self) -> list[str]:
        self.wait_for_training()
        everyone, shard = self.processes(), self.rng.choice(sorted(self.shards.iterdir()))
        away = shard.rename(self.shards.with_name("away"))
        self.wait_for_the_end(everyone, must_have_saved=True)
        away.rename(shard)
        return ["shard"]

    def disk(self) -> list[str]:
        self.wait_for_training()
        everyone, ballast = self.processes(), self.run.with_name("ballast")
        deadline = time.monotonic() + SECONDS_TO_END
        with ballast.open("wb", buffering=0) as file:
            while self.job.poll() is None and time.monotonic() < deadline:
                try:  # again and again, as a checkpoint that goes leaves room
                    file.write(bytes(2**20))
                except OSError:
                    time.sleep(0.01)
        self.wait_for_the_end(everyone)
        ballast.unlink()
        return ["disk"]

    def processes(self) -> list[psutil.Process]:
        return [self.job, *self.job.children(recursive=True)]

    def wait_for_training(self) -> None:
        self.wait_for(lambda: logged_steps(self.run) >= self.goal)

    def wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.job.poll() is not None:
                sys.exit(f"The run ended by itself, with {self.job.returncode}. See {self.log}.")
            time.sleep(0.002)

    def wait_for_the_end(self, everyone: list, must_have_saved: bool = False) -> None:
        if left := psutil.wait_procs(everyone, SECONDS_TO_END)[1]:
            for process in left:
                process.kill()
            sys.exit(f"{len(left)} process(es) outlived the fault. See {self.log}.")
        saved = must_have_saved and Checkpoint.find(self.run).manifest.progress.step
        if must_have_saved and saved != logged_steps(self.run):
            sys.exit(f"Step {saved} is saved, and {logged_steps(self.run)} ran. See {self.log}.")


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
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--only", choices=sorted(set(FAULTS)), help="one kind of fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default="runs/benchmark-soak")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        private = ["unshare", "--mount", "--map-root-user"]
        os.execvp("unshare", [*private, sys.executable, *sys.orig_argv[1:], "--inside"])
    started, work, rng = time.monotonic(), new_folder(arguments.work), random.Random(arguments.seed)
    (disk := work / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", disk], check=True)
    shards, run = shutil.copytree(scene_shards(), work / "shards"), disk / "run"
    steps = STEPS_PER_FAULT * arguments.faults
    command = [*DS_TRAIN, "train", arguments.recipe, "--nproc=2", f"train.steps={steps}", *SETTINGS]
    command.append(f"data.sources.0.path={shards}")
    timed(*command, f"run.dir={work / 'unbroken'}", quiet=True)

    tally = Counter()
    for number in range(1, arguments.faults + 1):
        attempt = Attempt([*command, f"run.dir={run}"], run, shards, work / "broken.log", rng)
        tally.update(done := getattr(attempt, arguments.only or rng.choice(FAULTS))())
        print(f"fault {number}: {done[0]}, after step {logged_steps(run)}", flush=True)
    timed(*command, f"run.dir={run}", quiet=True)

    found = differences(run, work / "unbroken")
    print(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    print(f"after {steps} steps and {time.monotonic() - started:.0f} s, different: {found or None}")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
