"""How indexing, a step, a late resume and a second start grow from 100,000 samples to 1,000,000."""

import argparse
import io
import json
import os
import shutil
import sys
import tarfile
import time
from pathlib import Path
from statistics import median

from PIL import Image

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed
from ds_train.data.shards import open_shards
from ds_train.data.sources.caching import Builders
from ds_train.processes import usable_cores
from ds_train.recipe.data_schema import TrainingSource

SIZES, PER_SHARD, STEPS, ROUNDS, MOST_GROWTH = (100_000, 1_000_000), 1000, 60, 3, 1.2


def write_shards(folder: Path, num_samples: int) -> Path:
    """They are copies of one, which the index cannot know."""
    folder.mkdir()
    shards = [folder / f"{number:04d}.tar" for number in range(num_samples // PER_SHARD)]
    with tarfile.open(shards[0], "w") as tar:
        for number in range(PER_SHARD):
            Image.new("RGB", (32, 32), number * 16_000).save(image := io.BytesIO(), "PNG")
            for ending, data in (("png", image.getvalue()), ("txt", f"tint {number}".encode())):
                entry = tarfile.TarInfo(f"{number}.{ending}")
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
    for shard in shards[1:]:
        shutil.copy(shards[0], shard)
    return folder


def train(folder: Path, steps: int) -> float:
    return timed(
        *(*DS_TRAIN, "train", "lumina/tiny", "data.sources=[shards]", "run.dir=run"),
        *(f"train.steps={steps}", "log.every=10", "sample.prompts=[]", "checkpoint.keep=1"),
        cwd=folder,
        quiet=True,
    )


def step_and_resume(folder: Path, size: int) -> tuple[float, float]:
    """Training to 95% of the epoch would take hours, so the checkpoint is moved there."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    train(folder, STEPS)
    step = median(line["step_seconds"] for line in read_lines(folder / "run/metrics.jsonl")[1:])
    (file,) = folder.glob("run/checkpoints/step-*/manifest.json")
    manifest = json.loads(file.read_text())
    manifest["progress"]["cursors"] = [size * 95 // 100]
    file.write_text(json.dumps(manifest))
    file.with_name("checksums.json").unlink()
    seconds = train(folder, STEPS + 1)
    assert read_lines(folder / "run/metrics.jsonl")[-1]["epoch"] > 0.95
    return step, seconds


def start_in_epochs(folder: Path) -> float:
    """Up to the end of the first step, for a run that must hold out and count its steps."""
    shutil.rmtree(folder / "epochs", ignore_errors=True)
    return timed(
        *(*DS_TRAIN, "train", "lumina/tiny", "data.sources=[{path: shards, holdout: 0.01}]"),
        *("train={epochs: 1, batch_tokens: 4096}", "run={dir: epochs, max_minutes: 1e-6}"),
        "sample.prompts=[]",
        cwd=folder,
        quiet=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/benchmark-scaling")
    work = new_folder(parser.parse_args().work)
    os.environ["DS_TRAIN_CACHE"] = str(work / "cache")
    indexing = []
    for size in SIZES:
        (work / str(size)).mkdir()
        shards, started = write_shards(work / f"{size}/shards", size), time.monotonic()
        open_shards(TrainingSource(path=str(shards)), Builders(usable_cores()))
        indexing.append(time.monotonic() - started)

    # In turns, so that a change in the machine's speed meets both alike.
    rounds = [[step_and_resume(work / str(size), size) for size in SIZES] for _ in range(ROUNDS)]
    step, resume = ([median(each[n][k] for each in rounds) for n in (0, 1)] for k in (0, 1))
    first, *later = ([start_in_epochs(work / str(s)) for s in SIZES] for _ in range(ROUNDS + 1))
    second = [median(each) for each in zip(*later, strict=True)]
    flat = {"step": step, "resume": resume, "second start": second}
    for name, (small, large) in ({"index": indexing, "first start": first} | flat).items():
        print(f"{name}: {small:.4g} s, then {large:.4g} s: {large / small:.2f} times")
    is_linear = indexing[1] / indexing[0] < MOST_GROWTH * SIZES[1] / SIZES[0]
    sys.exit(not is_linear or any(large > MOST_GROWTH * small for small, large in flat.values()))


if __name__ == "__main__":
    main()
