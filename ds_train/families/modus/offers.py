"""What a row offers of each modality, read from the published layouts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, TypeAdapter, ValidationError

from ds_train.data.buckets import Size
from ds_train.data.records.captions import (
    DEFAULT_FIELDS,
    NoCaption,
    as_captions,
    decode_text,
    find_captions,
)
from ds_train.data.records.images import checked_image, is_image
from ds_train.data.records.normalize import column_named
from ds_train.data.records.parsing import parse_record, without_missing
from ds_train.data.records.reduced import Picture
from ds_train.data.samples import Sample
from ds_train.errors import SkipSample
from ds_train.families.modus.masks import Masks
from ds_train.families.modus.registry import DETECT, RGB, TEXT, Slot
from ds_train.families.modus.tokens import ModusVocabulary
from ds_train.families.unified.data.documents import unpacked


class Stored(NamedTuple):
    """A picture among the sample's files."""

    field: str
    size: Size


class Offer(NamedTuple):
    """One way to show a modality: a caption, a phrase's box, a category's masks."""

    value: str | np.ndarray | Stored | Masks | Picture
    """A text, the ids between the markers, or a picture."""
    words: str = ""
    """The phrase or the category."""


def asking(slot: Slot, words: str) -> str:
    """What precedes it as a target."""
    if slot.name == DETECT:
        return f"start detect the box of {words}"
    if slot.modality.layout == "masks":
        return f"start segment the mask of {words}"
    return f"[start grounding the phrase] {words}"


def telling(slot: Slot, words: str) -> str:
    """What precedes it as a condition."""
    return f"mask category: {words}" if slot.modality.layout == "masks" else words


_Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
_Side = Annotated[int, Field(ge=1)]
_Words = Annotated[str, Field(pattern=r"\S")]


class _Phrase(BaseModel):
    phrase: _Words
    bbox: _Box


class _Instance(BaseModel):
    category: _Words
    bbox: _Box | None = None
    segmentation: Annotated[Any, BeforeValidator(unpacked)] = None


class _Instances(BaseModel):
    size: tuple[_Side, _Side]
    instances: list[_Instance] | None


class _Detection(BaseModel):
    bbox: _Box
    label: int


class _Detections(BaseModel):
    image_size: tuple[_Side, _Side] | None = None
    detections: list[_Detection] | None


_PHRASES = TypeAdapter(list[_Phrase])
_OVERHANG = 0.25  # of the picture: detectors' boxes reach past it, but others are in other units


def _value(sample: Sample, record: dict[str, Any], slot: Slot) -> Any:
    """In the record, or in a file such as `a.dino.json`."""
    if (name := column_named(slot.column, record)) is not None:
        return record[name]
    field = f"{slot.column.lower()}.json"
    if slot.modality.kind != "text" and field in sample.files:
        return decode_text(sample.files[field], field).strip()
    return None


@dataclass(frozen=True)
class RowReader:
    vocabulary: ModusVocabulary
    max_pixels: int

    def offers(self, sample: Sample, slots: Sequence[Slot]) -> list[list[Offer]]:
        """For each slot. One that the row lacks has none."""
        record = without_missing(parse_record(sample.files.get("json", b"{}")))
        found = []
        for slot in slots:
            try:
                found.append(list(self._read(sample, _value(sample, record, slot), slot)))
            except ValidationError as error:
                problem = error.errors()[0]
                place = ".".join(map(str, [slot.column, *problem["loc"]]))
                raise SkipSample(f"its '{place}' is malformed: {problem['msg']}") from None
            except SkipSample:
                if slot.name != DETECT:  # the masks' boxes matter to nothing else
                    raise
                found.append([])
        return found

    def _read(self, sample: Sample, value: Any, slot: Slot) -> Iterator[Offer]:
        layout = slot.modality.layout
        if layout == "picture":
            yield from self._picture(sample, slot)
        elif layout == "text":
            yield from map(Offer, self._texts(sample, value, slot))
        elif (value := unpacked(value)) in (None, "", [], {}):
            return
        elif layout == "codes":
            yield Offer(self._codes(value, slot))
        elif layout == "detections":
            yield from self._detections(_Detections.model_validate(value), slot)
        elif layout == "masks" or slot.name == DETECT:
            yield from self._categories(_Instances.model_validate(value), slot)
        else:
            for each in _PHRASES.validate_python(value):
                if 0 < max(each.bbox) <= 1:
                    raise SkipSample(f"its '{slot.column}' has a box in fractions, not thousandths")
                yield Offer(
                    self._boxes([each.bbox], (1000, 1000), slot).ravel(), each.phrase.strip()
                )

    def _picture(self, sample: Sample, slot: Slot) -> Iterator[Offer]:
        members = sample.visit.members
        stems = [slot.column, slot.column.lower(), *[""] * (slot.name == RGB)]
        by_stem = {field.rpartition(".")[0]: field for field in members if is_image(field)}
        if field := next(filter(None, map(by_stem.get, stems)), None):
            member = members[checked_image(field, members, self.max_pixels)]
            yield Offer(Stored(field, (member.width, member.height)))
        elif any(f"{stem}.0".removeprefix(".") in by_stem for stem in stems):
            raise SkipSample(f"it has several pictures for {slot.name}, not one")

    def _texts(self, sample: Sample, value: Any, slot: Slot) -> list[str]:
        if slot.name == TEXT:
            return []
        if value is not None:
            return as_captions(value, slot.column)
        fields = [f"{slot.column}.txt", *(DEFAULT_FIELDS if slot.column == "caption" else ())]
        try:
            return list(filter(None, find_captions(sample.files, fields)[1]))
        except NoCaption:
            return []

    def _codes(self, value: Any, slot: Slot) -> np.ndarray:
        """They may be nested, as the rows of a grid are."""
        ids, length = self.vocabulary.codes[slot.name], slot.modality.length
        value = int(value) if isinstance(value, str) and value.isdecimal() else value  # in a CSV
        codes = np.array(value, dtype=object).ravel()
        is_sound = (type(n) in (int, float) and 0 <= n < len(ids) and not n % 1 for n in codes)
        if len(codes) != length or not all(is_sound):
            raise SkipSample(f"its '{slot.column}' is not {length} whole numbers below {len(ids)}")
        return ids[codes.astype(np.int64)]

    def _detections(self, row: _Detections, slot: Slot) -> Iterator[Offer]:
        if not row.detections:
            return
        found = sorted(row.detections, key=lambda each: each.bbox[0] ** 2 + each.bbox[1] ** 2)
        classes, labels = self.vocabulary.codes[slot.name], [each.label for each in found]
        if not 0 <= min(labels) <= max(labels) < len(classes):
            raise SkipSample(f"its '{slot.column}' has a label outside 0 to {len(classes) - 1}")
        boxes = self._boxes([each.bbox for each in found], row.image_size or (1, 1), slot)
        yield Offer(np.column_stack([boxes, classes[labels]]).ravel())

    def _categories(self, row: _Instances, slot: Slot) -> Iterator[Offer]:
        if row.size[0] * row.size[1] > self.max_pixels:
            raise SkipSample(f"its '{slot.column}' is larger than data.max_pixels")
        instances = row.instances or []
        for category in sorted({each.category for each in instances}):
            own = [each for each in instances if each.category == category]
            if slot.name != DETECT:
                if masks := [each.segmentation for each in own if each.segmentation]:
                    yield Offer(Masks(row.size, masks), category.strip())
            elif boxes := sorted((e.bbox for e in own if e.bbox), key=lambda box: (box[1], box[0])):
                yield Offer(self._boxes(boxes, row.size, slot).ravel(), category.strip())

    def _boxes(self, boxes: Sequence[_Box], size: Size, slot: Slot) -> np.ndarray:
        fractions = np.array(boxes) / (size * 2)
        if (fractions[:, 2:] < fractions[:, :2]).any() or abs(
            fractions - 0.5
        ).max() > 0.5 + _OVERHANG:
            raise SkipSample(
                f"its '{slot.column}' has a box that is not [x1, y1, x2, y2] within "
                f"{size[0]} x {size[1]}"
            )
        return self.vocabulary.box_tokens(fractions)
