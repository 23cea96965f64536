"""The CPU time of two fixed costs: starting a run, and taking a micro-batch from a worker."""

import itertools
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.commands import DS_TRAIN
from ds_train.data.dataset import open_sources
from ds_train.data.loader import load_steps
from ds_train.data.planner import Planner
from ds_train.families import load_recipe
from ds_train.families.lumina.family import Lumina

REPEATS = 5
TILES = (96, 3, 512, 512)  # a micro-batch of nanoVLM's, in bytes


def seconds_to_start(run: Path) -> float:
    """From the command to the first line of its log, with its worker's."""
    command = [*DS_TRAIN, "train", "lumina/tiny", "--nproc=1", "log.every=1", f"run.dir={run}"]
    process, log = psutil.Popen(command, stdout=subprocess.DEVNULL), run / "metrics.jsonl"
    try:
        while not (log.exists() and log.stat().st_size):
            assert process.poll() is None
            time.sleep(0.01)
        return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(True)))
    finally:
        process.kill()
        process.wait()


class Heavy(Lumina):
    def collate(self, samples):
        return super().collate(samples)._replace(buckets=[torch.ones(TILES, dtype=torch.uint8)])


def seconds_to_take() -> list[float]:
    """In the rank, which also reads a byte of every page, so that none is left to be mapped."""
    family = Heavy(load_recipe("lumina/tiny", ["train.batch_size=1"]))
    planner = Planner(family.recipe, open_sources(family.recipe.data), family.cost)
    plans = itertools.islice(planner.steps(planner.start), 4 * REPEATS + 1)
    marks = []
    for step in load_steps(plans, family, 0, 1, pin_memory=False, micro_batch_tokens=1):
        (tiles,) = step.micro_batches[0].batch.buckets
        assert tiles.flatten()[:: os.sysconf("SC_PAGESIZE")].all()
        marks.append(time.process_time())
    return [after - before for before, after in itertools.pairwise(marks)]


def main() -> None:
    torch.set_num_threads(1)
    taken = seconds_to_take()  # which also draws and indexes the scenes, once
    megabytes = torch.Size(TILES).numel() / 1e6
    print(
        f"a micro-batch of {megabytes:.0f} MB: {median(taken):.3f} CPU-s, at most {max(taken):.3f}"
    )
    with tempfile.TemporaryDirectory() as folder:
        starts = [seconds_to_start(Path(folder, str(number))) for number in range(REPEATS)]
    print(f"to the end of step 1: {median(starts):.1f} CPU-s, at most {max(starts):.1f}")


if __name__ == "__main__":
    main()
