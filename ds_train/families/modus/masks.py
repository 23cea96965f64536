"""Instance masks in COCO's encodings, painted as a picture."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageColor
from pycocotools import mask as coco_masks

from ds_train.data.buckets import Size
from ds_train.errors import SkipSample, first_line

# Tableau's twenty colours, as matplotlib's tab20 lists them.
_COLORS = (
    "1f77b4 aec7e8 ff7f0e ffbb78 2ca02c 98df8a d62728 ff9896 9467bd c5b0d5 "
    "8c564b c49c94 e377c2 f7b6d2 7f7f7f c7c7c7 bcbd22 dbdb8d 17becf 9edae5"
)
TAB20 = np.array([ImageColor.getrgb(f"#{color}") for color in _COLORS.split()], np.uint8)
_LEAST_BRIGHTNESS = 64  # half of the darkest of those colours' brightest channel


class Masks(NamedTuple):
    """One category's instances."""

    size: Size
    segmentations: Sequence[Any]

    def painted(self, rng: np.random.Generator) -> Image.Image:
        pixels, colors = np.zeros((*self.size[::-1], 3), np.uint8), rng.permutation(TAB20)
        for number, segmentation in enumerate(self.segmentations):
            pixels[self._decoded(segmentation)] = colors[number % len(colors)]
        return Image.fromarray(pixels)

    def _decoded(self, segmentation: Any) -> np.ndarray:
        width, height = self.size
        try:
            if isinstance(segmentation, str):
                segmentation = {"counts": segmentation, "size": [height, width]}
            if isinstance(segmentation, list):  # polygons
                segmentation = coco_masks.merge(coco_masks.frPyObjects(segmentation, height, width))
            elif list(segmentation["size"]) != [height, width]:
                raise ValueError(f"its size is {segmentation['size']}, not {[height, width]}")
            elif isinstance(segmentation["counts"], list):
                segmentation = coco_masks.frPyObjects(segmentation, height, width)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                return coco_masks.decode(segmentation).astype(bool)
        except Exception as error:  # the library raises Exception itself
            raise SkipSample(f"one of its masks cannot be decoded: {first_line(error)}") from None


def foreground(painted: Image.Image) -> np.ndarray:
    return np.asarray(painted).max(axis=2) >= _LEAST_BRIGHTNESS
