"""Trains llada2/smollm2, and compares its masked validation loss before and after.

GSM8K is OpenAI's. The loss is that of the answers' tokens, without padding, under the same masks.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed

TARGET_CUT, TARGET_SECONDS = 0.30, 1200


def parse_arguments(description: str | None, work: str) -> tuple[Path, list[str]]:
    """Of a benchmark on GSM8K: a new folder to work in, and the overrides of its recipe."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, help="a folder with train.jsonl and test.jsonl, in place of the Hub"
    )
    parser.add_argument("--work", type=Path, default=work)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    overrides = list(arguments.overrides)
    if arguments.data:
        for section, split in (("data", "train"), ("validation", "test")):
            local = {"path": str(arguments.data / f"{split}.jsonl"), "config": [], "split": None}
            overrides.insert(0, f"{section}.sources.0={json.dumps(local)}")
    return new_folder(arguments.work), overrides


def main() -> None:
    work, overrides = parse_arguments(__doc__, "runs/benchmark-gsm8k")
    seconds = timed(*DS_TRAIN, "train", "llada2/smollm2", f"run.dir={work}", *overrides)

    first, *_, last = read_lines(work / "validation.jsonl")
    cut = 1 - last["loss/answer"] / first["loss/answer"]
    print(
        f"masked loss on {last['samples']} test answers: {first['loss/answer']:.3f} -> "
        f"{last['loss/answer']:.3f}, a cut of {cut:.1%} (target {TARGET_CUT:.0%})"
    )
    print(f"in all {seconds:.0f} s (target {TARGET_SECONDS} s)")
    sys.exit(cut < TARGET_CUT or seconds > TARGET_SECONDS)


if __name__ == "__main__":
    main()
