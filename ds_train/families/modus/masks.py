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
            if isinstance(segmentation, list):  # polygons
                segmentation = coco_masks.merge(coco_masks.frPyObjects(segmentation, height, width))
            else:
                segmentation = _checked_runs(segmentation, height, width)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                return coco_masks.decode(segmentation).astype(bool)
        except Exception as error:  # the library raises Exception itself
            raise SkipSample(f"one of its masks cannot be decoded: {first_line(error)}") from None


def _checked_runs(stored: Any, height: int, width: int) -> dict[str, Any]:
    """The library would leave what short runs do not cover as it finds that memory."""
    stored = {"counts": stored, "size": [height, width]} if isinstance(stored, str) else stored
    if list(stored["size"]) != [height, width]:
        raise ValueError(f"its size is {stored['size']}, not {[height, width]}")
    counts = stored["counts"]
    runs = np.array(counts) if isinstance(counts, list) else _runs_in(counts)
    if runs.min() < 0 or runs.sum() != height * width:
        raise ValueError(f"its runs do not cover {width} x {height} pixels")
    return coco_masks.frPyObjects(stored, height, width) if isinstance(counts, list) else stored


def _runs_in(counts: str | bytes) -> np.ndarray:
    """Signed numbers of five bits a character, of which all but three are differences."""
    text = counts.encode() if isinstance(counts, str) else counts
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    last = np.flatnonzero(digits & 0x20 == 0)
    lengths = np.diff(last, prepend=-1)
    first = last - lengths + 1
    shifts = 5 * (np.arange(len(digits)) - first.repeat(lengths))
    runs = np.add.reduceat((digits & 0x1F) << shifts, first)
    runs -= (digits[last] >> 4 & 1) << 5 * lengths
    for start in (1, 2):
        runs[start::2] = runs[start::2].cumsum()
    return runs


def foreground(painted: Image.Image) -> np.ndarray:
    return np.asarray(painted).max(axis=2) >= _LEAST_BRIGHTNESS
