"""Packs all of the Open Clip Art Library and trains one epoch on it, within a limit of memory.

The images are from Debian's openclipart-png package. Their file names serve as captions.
"""

import argparse
import json
import resource
import sys
from collections import Counter
from pathlib import Path

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed

LIMIT_GB = 4


def peak_gb() -> float:
    """Of the largest process so far, loader workers included."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/openclipart/png")
    parser.add_argument("--work", type=Path, default="runs/benchmark-clipart")
    arguments = parser.parse_args()
    work, images = new_folder(arguments.work), sorted(arguments.data.rglob("*.png"))
    records = [{"path": str(path), "caption": path.stem.replace("_", " ")} for path in images]
    (work / "list.json").write_text(json.dumps(records))
    seconds = timed(*DS_TRAIN, "shards", "list.json", "shards", cwd=work)
    print(f"packed in {seconds:.0f} s and {peak_gb():.2f} GB")
    seconds = timed(
        *(*DS_TRAIN, "train", "lumina/tiny", "data.sources=[shards]", "run.dir=run"),
        *("train={epochs: 1, batch_size: 32}", "data.workers=2"),
        cwd=work,
    )
    trained = read_lines(work / "run/metrics.jsonl")[-1]["samples"]
    skipped = [line for file in work.glob("*/skipped.jsonl") for line in read_lines(file)]
    for reason, count in Counter(line["reason"].rpartition(" is ")[2] for line in skipped).items():
        print(f"skipped {count}: {reason}")
    print(f"{trained:,} trained + {len(skipped):,} skipped, of {len(images):,}")
    print(f"one epoch in {seconds:.0f} s and {peak_gb():.2f} GB (target {LIMIT_GB} GB)")
    sys.exit(trained + len(skipped) != len(images) or peak_gb() >= LIMIT_GB)


if __name__ == "__main__":
    main()
