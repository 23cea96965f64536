"""`builtin:modalities`: one or two shapes, with their exact depth, edges, masks and boxes.

Runs resume on these shards, so what a version draws must never change.
"""

import io
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ds_train.data.sources.builtin.scenes import BACKGROUNDS, COLORS, SHAPES, drawn_shards

MODALITIES_VERSION = 1
NUM_SCENES, SIDE, MOSAIC_CELLS = 4096, 48, 3
RADII = range(8, 15)
PALETTE = np.array([*COLORS.values(), *BACKGROUNDS.values()], np.uint8)


class _Thing(NamedTuple):
    radius: int
    x: int
    y: int
    shape: str
    color: str

    @property
    def box(self) -> list[int]:
        radius = self.radius
        return [self.x - radius, self.y - radius, self.x + radius, self.y + radius]

    def mask(self) -> np.ndarray:
        # Twice the distance from a pixel's centre, which keeps every comparison in whole numbers.
        down, across = 2 * np.indices((SIDE, SIDE)) + 1 - 2 * np.array([[[self.y]], [[self.x]]])
        size = 2 * self.radius
        if self.shape == "circle":
            return down**2 + across**2 < size**2
        width = 2 * size if self.shape == "square" else down + size + 2
        return (abs(down) < size) & (2 * abs(across) < width)


def modality_shards() -> Path:
    return drawn_shards(f"modalities-v{MODALITIES_VERSION}", scene_files, NUM_SCENES)


def mosaic_colors(codes: np.ndarray) -> np.ndarray:
    """The decoder of `mosaic`: [cells] -> [cells, 3] in [-1, 1]."""
    return PALETTE[codes] / 127.5 - 1


def scene_files(number: int) -> dict[str, bytes]:
    background, things = _arranged(number)
    owners = np.zeros((SIDE, SIDE), np.int64)  # 0 is the background
    for owner, thing in enumerate(things, start=1):
        owners[thing.mask()] = owner
    names = [*COLORS, *BACKGROUNDS]
    codes = np.array([names.index(name) for name in (background, *(t.color for t in things))])[
        owners
    ]
    # Bright is near. The ground comes closer toward the bottom, and larger things are nearer.
    nearness = np.array([0, *(15 * thing.radius + 45 for thing in things)])[owners]
    depth = np.where(owners, nearness, np.arange(SIDE)[:, None])
    edges = np.zeros((SIDE, SIDE), bool)
    edges[1:] |= owners[1:] != owners[:-1]
    edges[:, 1:] |= owners[:, 1:] != owners[:, :-1]
    cells = codes.reshape(MOSAIC_CELLS, -1, MOSAIC_CELLS, SIDE // MOSAIC_CELLS).swapaxes(1, 2)
    subjects = " and ".join(f"a {thing.color} {thing.shape}" for thing in things)
    record = _annotations(things, owners) | {
        "caption": f"{subjects} on {background}",
        "mosaic": [int(np.bincount(c).argmax()) for c in cells.reshape(MOSAIC_CELLS**2, -1)],
    }
    images = {"rgb": PALETTE[codes], "depth": depth, "edges": 255 * edges}
    files = {f"{name}.bmp": _bitmap(pixels) for name, pixels in images.items()}
    return files | {"json": json.dumps(record).encode()}


def _arranged(number: int) -> tuple[str, list[_Thing]]:
    """The background, and the things from far to near. They differ in colour and barely overlap."""
    # `random()` is the one method whose values Python keeps the same across releases.
    draw = random.Random(number).random

    def one_of(options: Any) -> Any:
        return list(options)[int(draw() * len(options))]

    background, count = one_of(BACKGROUNDS), one_of([1, 2])
    while True:
        things = []
        for radius in sorted(one_of(RADII) for _ in range(count)):
            x, y = (one_of(range(radius, SIDE - radius + 1)) for _ in "xy")
            things.append(_Thing(radius, x, y, one_of(SHAPES), one_of(COLORS)))
        far, near = things[0], things[-1]
        is_apart = max(abs(far.x - near.x), abs(far.y - near.y)) > far.radius + near.radius - 4
        if count == 1 or (is_apart and far.color != near.color):
            return background, things


def _annotations(things: list[_Thing], owners: np.ndarray) -> dict[str, Any]:
    from pycocotools import mask as coco_masks

    grounding, instances, detections = [], [], []
    for owner, thing in enumerate(things, start=1):
        in_thousandths = [min(round(1000 * edge / SIDE), 999) for edge in thing.box]
        grounding.append({"phrase": f"{thing.color} {thing.shape}", "bbox": in_thousandths})
        runs = coco_masks.encode(np.asfortranarray(owners == owner, np.uint8))
        mask = {"size": [SIDE, SIDE], "counts": runs["counts"].decode()}
        instances.append({"category": thing.shape, "bbox": thing.box, "segmentation": mask})
        detections.append({"bbox": thing.box, "label": list(SHAPES).index(thing.shape)})
    return {
        "grounding": grounding,
        "det_seg": {"size": [SIDE, SIDE], "instances": instances},
        "coco_det": {"image_size": [SIDE, SIDE], "detections": detections},
    }


def _bitmap(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "BMP")
    return file.getvalue()
