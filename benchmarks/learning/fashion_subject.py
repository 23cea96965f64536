"""Teaches a Lumina that has never seen trousers to generate them, from a kohya folder of 20 images.

The LoRA is trained with and without regularisation images. Its ComfyUI file is then applied to the
base model, and `fashion_mnist`'s judge scores the trigger's images and those of the other classes.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed
from benchmarks.learning.fashion_mnist import CAPTIONS, accuracy, pack, read_split, train_judge

SUBJECT, TRIGGER = 1, "sks"
OTHERS = [label for label in range(len(CAPTIONS)) if label != SUBJECT]
SUBJECT_IMAGES, REGULARISATION_IMAGES = 20, 20  # the second, of each other class
SUBJECT_SAMPLES, OTHER_SAMPLES, SHOWN = 100, 40, 8
TARGET_ACCURACY, MOST_LOST = 0.70, 0.10
RECIPE = Path(__file__).absolute().with_suffix(".yaml")


def write_kohya_folder(images: np.ndarray, labels: np.ndarray, root: Path) -> None:
    """No image has a caption file, so the folders' names are the captions."""
    folders = {SUBJECT: (f"img/10_{TRIGGER}", SUBJECT_IMAGES)}
    folders |= {label: (f"reg/1_{CAPTIONS[label]}", REGULARISATION_IMAGES) for label in OTHERS}
    for label, (name, count) in folders.items():
        folder = new_folder(root / name)
        for number, image in enumerate(images[labels == label][:count]):
            Image.fromarray(image).save(folder / f"{number}.png")


def generate(work: Path, base: Path, name: str, *flags: object) -> tuple[np.ndarray, np.ndarray]:
    """The images, and the class that each should show."""
    wanted = np.array([SUBJECT] * SUBJECT_SAMPLES + OTHERS * OTHER_SAMPLES)
    prompts = (TRIGGER if label == SUBJECT else CAPTIONS[label] for label in wanted)
    (work / "prompts.txt").write_text("\n".join(prompts))
    out = work / f"samples-{name}"
    command = ["sample", base, "--input", "prompts.txt", "--out", out, *flags]
    timed(*DS_TRAIN, *command, cwd=work, quiet=True)
    files = (out / row["file"] for row in read_lines(out / "prompts.jsonl"))
    return np.stack([Image.open(file).convert("L") for file in files]), wanted


def scores(judge: nn.Module, images: np.ndarray, wanted: np.ndarray) -> tuple[float, float]:
    own = wanted == SUBJECT
    return accuracy(judge, images[own], wanted[own]), accuracy(judge, images[~own], wanted[~own])


def strip(images: np.ndarray) -> np.ndarray:
    """Some of the trigger's images, and one of each other class."""
    return np.hstack([*images[:SHOWN], *images[SUBJECT_SAMPLES:][: len(OTHERS)]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--work", type=Path, default="runs/benchmark-fashion-subject")
    parser.add_argument("--base", type=Path, help="The base run of an earlier start.")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    images, labels = read_split(arguments.data, "train")
    work = new_folder(arguments.work).absolute()
    base = arguments.base.absolute() if arguments.base else work / "base"
    if not arguments.base:
        pack(images[labels != SUBJECT], labels[labels != SUBJECT], work)
        recipe = RECIPE.with_name("fashion_mnist.yaml")
        timed(*DS_TRAIN, "train", recipe, "data.sources=[shards]", "run.dir=base", cwd=work)
    write_kohya_folder(images, labels, work / "kohya")

    generated = {"base": generate(work, base, "base")}
    for name, source in (("subject-alone", "kohya/img"), ("regularised", "kohya")):
        settings = [f"model.init_from={base}", f"data.sources=[{source}]", f"run.dir={name}"]
        seconds = timed(*DS_TRAIN, "train", RECIPE, *settings, *arguments.overrides, cwd=work)
        print(f"{name}: trained in {seconds:.0f} s")
        (file,) = (work / name / "exports").glob("*.safetensors")
        generated[name] = generate(work, base, name, "--lora", file)

    judge = train_judge(images, labels)
    found = {name: scores(judge, *pair) for name, pair in generated.items()}
    for name, (subject, others) in found.items():
        print(f"{name}: '{TRIGGER}' is trousers {subject:.0%}; other classes right {others:.1%}")
    rows = [strip(own) for own, _ in generated.values()]
    Image.fromarray(np.vstack(rows).repeat(2, axis=0).repeat(2, axis=1)).save(work / "grid.png")
    print(f"{work / 'grid.png'} has a row for each")
    subject, others = found["regularised"]
    sys.exit(subject < TARGET_ACCURACY or found["base"][1] - others >= MOST_LOST)


if __name__ == "__main__":
    main()
