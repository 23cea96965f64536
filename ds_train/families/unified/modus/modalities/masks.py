"""Instance masks in COCO's encodings, painted as an image."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from PIL import Image, ImageColor
from pycocotools import mask as coco_masks
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat

from ds_train.data.records.buckets import Size
from ds_train.data.records.parsing import unpacked
from ds_train.data.samples import Sample
from ds_train.errors import SkipSample, first_line
from ds_train.families.unified.modus.modalities.base import Annotation, Modality
from ds_train.families.unified.modus.modalities.plain import ImageModality

# Tableau's twenty colours, as matplotlib's tab20 lists them.
_COLORS = (
    "1f77b4 aec7e8 ff7f0e ffbb78 2ca02c 98df8a d62728 ff9896 9467bd c5b0d5 "
    "8c564b c49c94 e377c2 f7b6d2 7f7f7f c7c7c7 bcbd22 dbdb8d 17becf 9edae5"
)
TAB20 = np.array([ImageColor.getrgb(f"#{color}") for color in _COLORS.split()], np.uint8)
_LEAST_BRIGHTNESS = 64  # half of the darkest of those colours' brightest channel


Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
ImageSide = Annotated[int, Field(ge=1)]
Words = Annotated[str, Field(pattern=r"\S")]


class _Instance(BaseModel):
    category: Words
    bbox: Box | None = None
    segmentation: Annotated[Any, BeforeValidator(unpacked)] = None


class _Instances(BaseModel):
    size: tuple[ImageSide, ImageSide]
    instances: list[_Instance] | None


def by_category(value: Any, modality: Modality) -> tuple[Size, dict[str, list[_Instance]]]:
    """The size of a row's image, and its instances."""
    row = _Instances.model_validate(value)
    if row.size[0] * row.size[1] > modality.max_pixels:
        raise SkipSample(f"its '{modality.column}' is larger than data.max_pixels")
    instances = row.instances or []
    categories = sorted({each.category for each in instances})
    return row.size, {name: [e for e in instances if e.category == name] for name in categories}


class MaskModality(ImageModality):
    figure = "mask_iou"
    needs_words, most_as_condition = True, 2

    def _read(self, sample: Sample, record: Mapping[str, Any]) -> Iterator[Annotation]:
        if (value := self._structured(sample, record)) is None:
            return
        size, categories = by_category(value, self)
        for category, instances in categories.items():
            if masks := [each.segmentation for each in instances if each.segmentation]:
                yield Annotation(Masks(size, masks), category.strip())

    def asking(self, words: str) -> str:
        return f"start segment the mask of {words}"

    def telling(self, words: str) -> str:
        return f"mask category: {words}"

    def score(self, made: Image.Image, true: Image.Image) -> float:
        """Their colours are arbitrary."""
        a, b = foreground(made), foreground(true.resize(made.size, Image.Resampling.BICUBIC))
        return (a & b).sum() / max((a | b).sum(), 1)

    def show(
        self, annotation: Annotation, backdrop: Callable[[], Image.Image]
    ) -> dict[str, Image.Image | str]:
        return {"": annotation.value, "-drawn": _with_masks(backdrop(), annotation.value)}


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


def _with_masks(backdrop: Image.Image, masks: Image.Image) -> Image.Image:
    """All else is dimmed, so that a mask shows on an object of its own colour too."""
    masks = masks.resize(backdrop.size, Image.Resampling.NEAREST)
    dimmed = backdrop.point(lambda value: value // 3)
    inside = Image.fromarray(foreground(masks))
    return Image.composite(Image.blend(backdrop, masks, 0.5), dimmed, inside)
