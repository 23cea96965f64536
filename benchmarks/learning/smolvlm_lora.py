"""Trains `nanovlm/lora` on the Tux Paint stamps under `deepspeed --hostfile`, on two ranks.

The images are the Tux Paint project's, from Debian's tuxpaint-stamps-default package.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.commands import new_folder, read_lines, timed_on_two_ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/tuxpaint/stamps")
    parser.add_argument("--work", type=Path, default="runs/benchmark-smolvlm-lora")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    work = new_folder(arguments.work)
    seconds = timed_on_two_ranks(
        work,
        "nanovlm/lora",
        f"data.sources=[{{path: '{arguments.data.absolute()}', lines: first, holdout: 0.04}}]",
        "images.max_side=512",  # one tile for each stamp, as a CPU takes seconds for a tile
        "train={steps: 16, batch_size: 8}",
        "validation={at_start: true, every: 8}",
        *("log.every=1", *arguments.overrides),
    )
    first, *_, last = read_lines(work / "run/validation.jsonl")
    print(f"validation loss {first['loss']:.3f} -> {last['loss']:.3f}", end=" ")
    print(f"on {last['samples']} stamps, in {seconds:.0f} s")
    sys.exit(last["loss"] >= first["loss"])


if __name__ == "__main__":
    main()
