"""Loading alone.

python -m benchmarks.speed.baselines.loader ours|webdataset RECIPE FOLDER [key=value ...]
"""

import itertools
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.speed.baselines.loop import DEVICE, Log, our_steps
from ds_train.families import load_family, load_recipe
from ds_train.processes import end_with_parent

STEPS_PER_WORKER = 3  # in a logged line, as the workers deliver in bursts


def ours(recipe: Any) -> Iterator[int]:
    """The number of images in each step. Their noise is drawn too, as for training."""
    for step in our_steps(load_family(recipe)):
        yield sum(len(micro_batch.sources) for micro_batch in step.micro_batches)


def square(side: int, image: Image.Image) -> np.ndarray:
    """Lumina's published way, whose halving is quicker than one bicubic resize."""
    while min(image.size) >= 2 * side:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    width, height = (round(each * side / min(image.size)) for each in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    covering = image.resize((width, height), Image.Resampling.BICUBIC)
    return np.array(covering.crop((left, top, left + side, top + side)))


def stock(recipe: Any) -> Iterator[int]:
    shards = sorted(map(str, Path(recipe.data.sources[0].path).glob("*.tar")))
    dataset = (
        webdataset.WebDataset(shards, shardshuffle=len(shards))
        .repeat()
        .decode("pil")
        .to_tuple("jpg", "txt")
        .map_tuple(partial(square, recipe.data.resolutions[0].size), str)
    )
    loader = DataLoader(
        dataset,
        recipe.train.batch_size,
        num_workers=recipe.data.workers,
        worker_init_fn=end_with_parent,
        pin_memory=DEVICE.type == "cuda",
    )
    for images, _ in loader:
        yield len(images)


def main() -> None:
    side, recipe_file, folder, *overrides = sys.argv[1:]
    recipe = load_recipe(recipe_file, overrides)
    steps, log = {"ours": ours, "webdataset": stock}[side](recipe), Log(folder)
    while count := sum(itertools.islice(steps, STEPS_PER_WORKER * max(recipe.data.workers, 1))):
        log.add(count)


if __name__ == "__main__":
    main()
