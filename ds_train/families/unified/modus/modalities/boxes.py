"""Modalities that are boxes, each written as four coordinate tokens."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, TypeAdapter

from ds_train.data.records.buckets import Size
from ds_train.data.samples import Sample
from ds_train.errors import SkipSample, UserError
from ds_train.families.unified.modus.modalities.base import (
    Annotation,
    Decoders,
    Modality,
    as_numbers,
)
from ds_train.families.unified.modus.modalities.masks import (
    TAB20,
    Box,
    ImageSide,
    Words,
    by_category,
)
from ds_train.families.unified.modus.recipe import ModusSample
from ds_train.generation.batching import Decoding


class _Phrase(BaseModel):
    phrase: Words
    bbox: Box


class _Detection(BaseModel):
    bbox: Box
    label: int


class _Detections(BaseModel):
    image_size: tuple[ImageSide, ImageSide] | None = None
    detections: list[_Detection] | None


_PHRASES = TypeAdapter(list[_Phrase])
_OVERHANG = 0.25  # of the image: detectors' boxes reach past it, but others are in other units


class Boxes(NamedTuple):
    edges: np.ndarray  # [boxes, 4], as fractions of the image
    classes: np.ndarray  # [boxes]; 0 where there are none


class BoxModality(Modality):
    figure = "box_iou"

    has_classes: ClassVar[bool]

    @property
    def classes(self) -> np.ndarray:
        """Their ids."""
        return self.vocabulary.codes[self.owner]

    def boxes(self, ids: np.ndarray) -> Boxes:
        rows = ids.reshape(-1, 4 + self.has_classes)
        classes = np.zeros(len(rows), np.int64)
        if self.has_classes:
            classes = np.searchsorted(self.classes, rows[:, 4])
        return Boxes(self.vocabulary.boxes(rows[:, :4]), classes)

    def parse(self, value: str | tuple[float, ...], key: str) -> Annotation:
        numbers, width = as_numbers(value), 4 + self.has_classes
        rows = numbers[: len(numbers) // width * width].reshape(-1, width)
        is_sound = (rows[:, :2] <= rows[:, 2:4]).all() and ((rows >= 0) & (rows <= 1000)).all()
        are_known = np.isin(rows[:, 4:], range(len(self.classes))).all()
        if not (0 < rows.size == len(numbers) and is_sound and are_known and not (rows % 1).any()):
            rest = ", then its class" if self.has_classes else ""
            raise UserError(
                f"{key} should list each box's x1, y1, x2, y2 in whole thousandths{rest}."
            )
        edges = self.vocabulary.box_tokens(rows[:, :4] / 1000)
        return Annotation(np.hstack([edges, self.classes[rows[:, 4:].astype(np.int64)]]).ravel())

    def may_follow(self, written: Sequence[int], max_tokens: int) -> np.ndarray | None:
        num_boxes, edge = divmod(len(written), 4 + self.has_classes)
        if edge == 4:
            return self.classes
        coordinates = self.vocabulary.coordinates
        if edge >= 2:  # no box ends before it starts
            return coordinates[edge, coordinates[edge - 2].tolist().index(written[-2]) :]
        if edge or not num_boxes:
            return coordinates[edge]
        if self.is_grounding or len(written) + 5 > max_tokens:
            return None
        return np.append(coordinates[0], self.vocabulary.markers[self.owner][1])

    def generate(self, decoders: Decoders) -> Decoding[np.ndarray]:
        may_follow = partial(self.may_follow, max_tokens=decoders.max_tokens)
        return decoders.codes(may_follow, guided_by="text")

    def intermediate(self, settings: ModusSample) -> ModusSample:
        return settings.model_copy(update={"temperature": 0, "token_guidance": 1})

    def score(self, made: np.ndarray, true: np.ndarray) -> float:
        return box_iou(self.boxes(made), self.boxes(true), self.is_grounding)

    def show(
        self, annotation: Annotation, backdrop: Callable[[], Image.Image]
    ) -> dict[str, Image.Image | str]:
        boxes, listed = self.boxes(annotation.value), []
        for edges, label in zip(*boxes, strict=True):
            name = {"label": int(label)} if self.has_classes else {"phrase": annotation.words}
            listed.append(name | {"bbox": np.rint(1000 * edges).astype(int).tolist()})
        drawn = _with_boxes(backdrop(), boxes, annotation.words)
        return {"": json.dumps(listed, ensure_ascii=False), "-drawn": drawn}

    def _tokens(self, boxes: Sequence[Box], size: Size) -> np.ndarray:
        fractions = np.array(boxes) / (size * 2)
        is_inverted = (fractions[:, 2:] < fractions[:, :2]).any()
        if is_inverted or abs(fractions - 0.5).max() > 0.5 + _OVERHANG:
            raise SkipSample(
                f"its '{self.column}' has a box that is not [x1, y1, x2, y2] within "
                f"{size[0]} x {size[1]}"
            )
        return self.vocabulary.box_tokens(fractions)


class Grounding(BoxModality):
    """The box of a phrase."""

    has_classes, needs_words, is_grounding = False, True, True

    def _read(self, sample: Sample, record: Mapping[str, Any]) -> Iterator[Annotation]:
        if (value := self._structured(sample, record)) is None:
            return
        for each in _PHRASES.validate_python(value):
            if 0 < max(each.bbox) <= 1:
                raise SkipSample(f"its '{self.column}' has a box in fractions, not thousandths")
            yield Annotation(self._tokens([each.bbox], (1000, 1000)).ravel(), each.phrase.strip())


class CategoryBoxes(Grounding):
    """The task `detect`: the boxes of one category of the masks."""

    drops_conditions = False

    def _read(self, sample: Sample, record: Mapping[str, Any]) -> Iterator[Annotation]:
        found = []
        try:
            if (value := self._structured(sample, record)) is not None:
                size, categories = by_category(value, self)
                for category, instances in categories.items():
                    boxes = [each.bbox for each in instances if each.bbox]
                    if boxes := sorted(boxes, key=lambda box: (box[1], box[0])):
                        found.append(
                            Annotation(self._tokens(boxes, size).ravel(), category.strip())
                        )
        except SkipSample:  # the masks' boxes matter to no other task
            return iter(())
        return iter(found)

    def asking(self, words: str) -> str:
        return f"start detect the box of {words}"


class Detections(BoxModality):
    """All objects, each with its class."""

    has_classes, drops_conditions = True, False

    def _read(self, sample: Sample, record: Mapping[str, Any]) -> Iterator[Annotation]:
        value = self._structured(sample, record)
        if value is None or not (row := _Detections.model_validate(value)).detections:
            return
        found = sorted(row.detections, key=lambda each: each.bbox[0] ** 2 + each.bbox[1] ** 2)
        labels, last = [each.label for each in found], len(self.classes) - 1
        if not 0 <= min(labels) <= max(labels) <= last:
            raise SkipSample(f"its '{self.column}' has a label outside 0 to {last}")
        boxes = self._tokens([each.bbox for each in found], row.image_size or (1, 1))
        yield Annotation(np.column_stack([boxes, self.classes[labels]]).ravel())


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[n, 4] and [m, 4] -> [n, m] intersections over unions."""
    a, b = first[:, None], second[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(min=0).prod(axis=2)
    areas = [(box[..., 2:] - box[..., :2]).prod(axis=2) for box in (a, b)]
    return shared / np.maximum(areas[0] + areas[1] - shared, 1e-12)


def box_iou(made: Boxes, true: Boxes, is_one_box: bool) -> float:
    """Each box counts with its best match of its class, so extra and missing ones both cost."""
    matches = overlaps(made.edges, true.edges) * (made.classes[:, None] == true.classes)
    if is_one_box:  # the model is asked for any one of them
        return float(matches.max())
    return float(np.concatenate([matches.max(axis=0), matches.max(axis=1)]).mean())


def _with_boxes(backdrop: Image.Image, boxes: Boxes, words: str) -> Image.Image:
    pen, width = ImageDraw.Draw(backdrop), max(max(backdrop.size) // 200, 2)
    for edges, label in zip(*boxes, strict=True):
        corners = (edges * (backdrop.size * 2)).tolist()
        color = tuple(TAB20[(2 + 2 * label) % len(TAB20)].tolist())
        pen.rectangle(corners, outline=color, width=width)
        place, text = (corners[0] + width, corners[1] + width), words or str(label)
        pen.text(place, text, "white", font_size=6 * width, stroke_width=1, stroke_fill="black")
    return backdrop
