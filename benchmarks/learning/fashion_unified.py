"""Trains one unified model on Fashion-MNIST; then it generates 200 images and names 1,000.

The data is Zalando Research's, in the IDX files of Debian's dataset-fashion-mnist package. A small
convolutional network judges the images, and an answer counts only if it is the class's name.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed
from benchmarks.learning.fashion_mnist import accuracy, read_split, train_judge
from benchmarks.learning.fashion_names import NAMES, NUM_TESTED, name_images, save_dataset

TARGET_DRAWN, TARGET_NAMED, TARGET_SECONDS = 0.6, 0.7, 1200
SETTINGS = {"bagel": [], "llada_o": ["text.layout=ada_len", "sample.block_size=16"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=SETTINGS)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--work", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_intermixed_args()
    started, family = time.monotonic(), arguments.family
    work = new_folder(arguments.work or Path(f"runs/benchmark-fashion-{family}"))
    images, labels = read_split(arguments.data, "train")
    save_dataset(images, labels, work / "fashion")
    training_seconds = timed(
        *(*DS_TRAIN, "train", Path(__file__).absolute().with_suffix(".yaml"), "--nproc=2"),
        *(f"family={family}", *SETTINGS[family], "run.dir=run", *arguments.overrides),
        cwd=work,
    )

    prompts = [f"--prompt={name}" for name in NAMES for _ in range(20)]
    timed(*DS_TRAIN, "sample", "run", "--out", "samples", *prompts, cwd=work, quiet=True)
    listing = read_lines(work / "samples/prompts.jsonl")
    drawn = np.stack([Image.open(work / "samples" / row["file"]).convert("L") for row in listing])
    sheet = drawn.reshape(len(NAMES), -1, 28, 28).swapaxes(1, 2).reshape(len(NAMES) * 28, -1)
    Image.fromarray(sheet).save(work / "drawn.png")
    judge = train_judge(images, labels)
    in_class = accuracy(judge, drawn, np.array([NAMES.index(row["prompt"]) for row in listing]))

    images, labels = (values[:NUM_TESTED] for values in read_split(arguments.data, "t10k"))
    answers = name_images(work / "run", images)
    named = np.mean([answer == NAMES[label] for answer, label in zip(answers, labels, strict=True)])
    seconds = time.monotonic() - started
    print(f"in the prompt's class: {in_class:.1%} of {len(drawn)} (target {TARGET_DRAWN:.0%})")
    print(f"named correctly: {named:.1%} of {NUM_TESTED:,} (target {TARGET_NAMED:.0%})")
    print(f"training {training_seconds:.0f} s, in all {seconds:.0f} s (target {TARGET_SECONDS} s)")
    sys.exit(bool(in_class < TARGET_DRAWN or named < TARGET_NAMED or seconds > TARGET_SECONDS))


if __name__ == "__main__":
    main()
