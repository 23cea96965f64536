"""Trains a small nanoVLM on Fashion-MNIST, then has it name 1,000 test images.

The data is Zalando Research's, in the IDX files of Debian's dataset-fashion-mnist package. An
answer counts only if the generated text is exactly the class's name.
"""

import argparse
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import torch
from PIL import Image

from benchmarks.commands import DS_TRAIN, new_folder, timed
from benchmarks.learning.fashion_mnist import read_split
from ds_train.checkpoint.format import Checkpoint
from ds_train.commands.inference.model import load_model
from ds_train.families import load_family, restore_recipe
from ds_train.family import Prompt

NAMES = (
    *("t-shirt", "trousers", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)
NUM_TESTED, TARGET_ACCURACY, TARGET_SECONDS = 1000, 0.75, 600


def save_dataset(images: np.ndarray, labels: np.ndarray, folder: Path) -> None:
    """With the columns that the Hub's copy has."""
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=list(NAMES))}
    columns = {"image": [Image.fromarray(image) for image in images], "label": labels.tolist()}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).save_to_disk(folder)


@torch.no_grad()
def name_images(run: Path, images: np.ndarray) -> list[str]:
    checkpoint = Checkpoint.find(run)
    recipe = restore_recipe(checkpoint.manifest.recipe, str(run))
    family = load_family(recipe, checkpoint.files_for(recipe.family))
    weights = checkpoint.model_weights(checkpoint.has_ema)
    model = load_model(family, weights, torch.device("cpu"), torch.float32)
    rgb = [Image.fromarray(image).convert("RGB") for image in images]
    return family.generate(model, [Prompt(recipe.chat.question, image) for image in rgb])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--work", type=Path, default="runs/benchmark-fashion-names")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    started = time.monotonic()
    work = new_folder(arguments.work)
    save_dataset(*read_split(arguments.data, "train"), work / "fashion")
    recipe = Path(__file__).absolute().with_suffix(".yaml")
    training_seconds = timed(
        *DS_TRAIN, "train", recipe, "--nproc=2", "run.dir=run", *arguments.overrides, cwd=work
    )

    images, labels = (values[:NUM_TESTED] for values in read_split(arguments.data, "t10k"))
    answers = name_images(work / "run", images)
    score = np.mean([answer == NAMES[label] for answer, label in zip(answers, labels, strict=True)])
    seconds = time.monotonic() - started
    print(f"named correctly: {score:.1%} of {NUM_TESTED:,} (target {TARGET_ACCURACY:.0%})")
    print(f"training {training_seconds:.0f} s, in all {seconds:.0f} s (target {TARGET_SECONDS} s)")
    sys.exit(bool(score < TARGET_ACCURACY or seconds > TARGET_SECONDS))


if __name__ == "__main__":
    main()
