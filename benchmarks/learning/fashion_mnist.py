"""Trains Lumina on Fashion-MNIST under `deepspeed --hostfile`, and scores 200 of its images.

The judge is a small convolutional network trained on the real training images. The data is
Zalando Research's, in the IDX files of Debian's dataset-fashion-mnist package.
"""

import argparse
import gzip
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed, timed_on_two_ranks

CLASSES = (
    *("t-shirt", "pair of trousers", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "pair of ankle boots"),
)
CAPTIONS = [f"a photo of a {name}" for name in CLASSES]
TARGET_ACCURACY, TARGET_SECONDS = 0.75, 600


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes).copy()

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def pack(images: np.ndarray, labels: np.ndarray, work: Path) -> None:
    folder = new_folder(work / "images")
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(image).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(CAPTIONS[label])
    timed(*DS_TRAIN, "shards", folder, work / "shards", "--shard-samples", 5000)


def as_input(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(images)[:, None] / 127.5 - 1


def train_judge(images: np.ndarray, labels: np.ndarray) -> nn.Module:
    torch.manual_seed(0)
    judge = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, len(CLASSES))),
    )
    inputs, targets = as_input(images), torch.from_numpy(labels).long()
    batches = [rows for _ in range(2) for rows in torch.randperm(len(inputs)).split(128)]
    optimizer = torch.optim.AdamW(judge.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(judge(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        schedule.step()
    return judge


@torch.no_grad()
def accuracy(judge: nn.Module, images: np.ndarray, labels: np.ndarray) -> float:
    return float((judge(as_input(images)).argmax(dim=1).numpy() == labels).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--work", type=Path, default="runs/benchmark-fashion-mnist")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    started = time.monotonic()
    images, labels = read_split(arguments.data, "train")
    work = new_folder(arguments.work)
    pack(images, labels, work)

    recipe = Path(__file__).absolute().with_suffix(".yaml")
    training_seconds = timed_on_two_ranks(
        work, recipe, "data.sources=[{path: shards}]", *arguments.overrides
    )
    prompts = [f"--prompt={caption}" for caption in CAPTIONS * 20]
    timed(*DS_TRAIN, "sample", "run", "--out", "samples", *prompts, cwd=work, quiet=True)

    listing = read_lines(work / "samples/prompts.jsonl")
    drawn = np.stack([Image.open(work / "samples" / row["file"]).convert("L") for row in listing])
    judge = train_judge(images, labels)
    score = accuracy(judge, drawn, np.array([CAPTIONS.index(row["prompt"]) for row in listing]))
    print(f"judge on real test images: {accuracy(judge, *read_split(arguments.data, 't10k')):.1%}")
    seconds = time.monotonic() - started
    print(f"in the prompt's class: {score:.1%} of {len(drawn)} (target {TARGET_ACCURACY:.0%})")
    print(f"training {training_seconds:.0f} s, in all {seconds:.0f} s (target {TARGET_SECONDS} s)")
    sys.exit(score < TARGET_ACCURACY or seconds > TARGET_SECONDS)


if __name__ == "__main__":
    main()
