"""Trains one epoch on the Tux Paint stamps at two resolutions, and checks each was trained once.

The images are the Tux Paint project's, from Debian's tuxpaint-stamps-default package.
"""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

import webdataset

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed
from ds_train.families.lumina.data import Example
from ds_train.families.lumina.family import Lumina
from ds_train.family import Sample


class Witness(Lumina):
    """Lumina, noting each sample that it decodes for training."""

    def encode(self, sample: Sample) -> Example:
        example = super().encode(sample)
        with Path(self.recipe.run.dir, f"seen-{os.getpid()}.txt").open("a") as notes:
            notes.write(sample.visit.key + "\n")
        return example


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/tuxpaint/stamps")
    parser.add_argument("--work", type=Path, default="runs/benchmark-stamps")
    arguments = parser.parse_args()
    work = new_folder(arguments.work)
    timed(*DS_TRAIN, "shards", arguments.data, work / "shards", "--lines", "first")
    seconds = timed(
        *(*DS_TRAIN, "train", "lumina/tiny", "--nproc", 2, f"family={__spec__.name}:Witness"),
        f"data.sources=[{{path: '{work / 'shards'}'}}]",
        "data.resolutions=[{size: 32, share: 3}, {size: 64, share: 1}]",
        *("train.epochs=1", "train.batch_size=16", f"run.dir={work / 'run'}"),
    )

    shards = [str(path) for path in (work / "shards").glob("*.tar")]
    packed = Counter(row["__key__"] for row in webdataset.WebDataset(shards, shardshuffle=False))
    seen = Counter(key for path in work.glob("run/seen-*") for key in path.read_text().split())
    trained = read_lines(work / "run/metrics.jsonl")[-1]["samples"]
    is_exact = seen == packed and trained == len(packed)
    print(f"packed {len(packed)}, decoded {seen.total()}, trained {trained} in {seconds:.0f} s")
    print(f"every image exactly once: {is_exact}")
    sys.exit(not is_exact)


if __name__ == "__main__":
    main()
