"""Trains MODUS on the built-in scenes, then scores its depth and its grounding on unseen ones."""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.commands import DS_TRAIN, new_folder, timed
from ds_train.checkpoint.format import Checkpoint
from ds_train.commands.inference.model import load_model
from ds_train.data.records.images import decode_image
from ds_train.data.sources.builtin.scene_modalities import NUM_SCENES, scene_files
from ds_train.families import load_family, restore_recipe
from ds_train.families.unified.modus.modalities.boxes import overlaps
from ds_train.families.unified.modus.recipe import ModusPrompt
from ds_train.family import Prompt

UNSEEN = range(NUM_SCENES, NUM_SCENES + 200)  # the source ends before these
TARGET_DEPTH_RATIO, TARGET_IOU, TARGET_SECONDS = 0.5, 0.5, 1200
SETTINGS = ["train={steps: 2600, batch_size: 32}", "data.workers=0", "validation.every=1000"]


def depth_map(number: int, size: tuple[int, int]) -> np.ndarray:
    image = decode_image(scene_files(number)["depth.bmp"])
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC)) / 255


@torch.no_grad()
def scores(run: Path) -> tuple[float, float, dict[int, list[float]]]:
    """The depth errors of the model and of the mean map; the IoUs, by the scene's objects."""
    checkpoint = Checkpoint.find(run)
    recipe = restore_recipe(checkpoint.manifest.recipe, str(run))
    family = load_family(recipe, checkpoint.files_for(recipe.family))
    model = load_model(family, checkpoint.model_weights(True), torch.device("cpu"), torch.float32)
    scenes = [scene_files(number) for number in UNSEEN]
    images = [decode_image(files["rgb.bmp"]) for files in scenes]

    prompts = [Prompt("", image, entry=ModusPrompt(targets="depth")) for image in images]
    drawn = [output["depth"] for output in family.generate(model, prompts)]
    true = np.stack([depth_map(number, drawn[0].size) for number in UNSEEN])
    mean = np.mean([depth_map(number, drawn[0].size) for number in range(NUM_SCENES)], axis=0)

    ious = {1: [], 2: []}
    for files, image in zip(scenes, images, strict=True):
        for wanted in (phrases := json.loads(files["json"])["grounding"]):
            prompt = Prompt(wanted["phrase"], image, entry=ModusPrompt(targets="det"))
            (found,) = json.loads(family.generate(model, [prompt])[0]["det"])
            boxes = (np.array([each["bbox"]]) for each in (found, wanted))
            ious[len(phrases)].append(overlaps(*boxes).item())
    return abs(np.stack(drawn) / 255 - true).mean(), abs(mean - true).mean(), ious


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/benchmark-modus")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    started, work = time.monotonic(), new_folder(arguments.work)
    training_seconds = timed(
        *(*DS_TRAIN, "train", "modus/tiny", "--nproc=2", "run.dir=run"),
        *(*SETTINGS, *arguments.overrides),
        cwd=work,
    )
    chain = ["--image", f"builtin:modalities/{UNSEEN[0]}", "--target", "depth", "--target", "edges"]
    timed(*DS_TRAIN, "sample", "run", *chain, "--out", "chain", cwd=work)
    error, baseline, ious = scores(work / "run")
    ratio, iou, seconds = error / baseline, np.mean(ious[1] + ious[2]), time.monotonic() - started
    print(f"depth error {error:.4f}, and {baseline:.4f} for the mean map: {ratio:.2f} of it")
    print(f"grounding IoU {iou:.3f} over {len(ious[1] + ious[2])} phrases (target {TARGET_IOU})")
    print(f"  with one object {np.mean(ious[1]):.3f}, with two {np.mean(ious[2]):.3f}")
    print(f"training {training_seconds:.0f} s, in all {seconds:.0f} s (target {TARGET_SECONDS} s)")
    sys.exit(bool(ratio >= TARGET_DEPTH_RATIO or iou < TARGET_IOU or seconds > TARGET_SECONDS))


if __name__ == "__main__":
    main()
