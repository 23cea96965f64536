"""Writes some of Zalando Research's Fashion-MNIST as questions about images.

It reads the IDX files of Debian's dataset-fashion-mnist package.
"""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = (
    *("t-shirt", "trousers", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)
QUESTION = f"Which is it: {', '.join(NAMES)}? Answer with the name alone."


def read(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for split, prefix, count in [("train", "train", 240), ("test", "t10k", 100)]:
        images = read(arguments.data / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read(arguments.data / f"{prefix}-labels-idx1-ubyte.gz", 8)
        with (arguments.out / f"{split}.jsonl").open("w") as table:
            for number in range(count):
                Image.fromarray(images[number]).save(
                    arguments.out / (name := f"{split}-{number}.png")
                )
                row = {"image": name, "question": QUESTION, "answer": NAMES[labels[number]]}
                print(json.dumps(row), file=table)


if __name__ == "__main__":
    main()
