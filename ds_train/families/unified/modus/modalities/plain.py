"""Modalities that are texts, images, or a fixed number of codes."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL.Image import Image, Resampling

from ds_train.data.records.captions import DEFAULT_FIELDS, NoCaption, as_captions, find_captions
from ds_train.data.records.images import checked_image, is_image
from ds_train.data.records.normalize import column_named
from ds_train.data.samples import Sample
from ds_train.errors import SkipSample, UserError
from ds_train.families.unified.modus.modalities.base import (
    Annotation,
    Decoders,
    Modality,
    StoredImage,
    as_numbers,
    as_text,
)
from ds_train.families.unified.modus.recipe.registry import RGB
from ds_train.generation.batching import Decoding
from ds_train.previews import prompt_image


class TextModality(Modality):
    figure = "exact_match"
    drops_conditions = False

    def _read(self, sample: Sample, record: Mapping[str, Any]) -> Iterator[Annotation]:
        name = column_named(self.column, record)
        if name is not None and record[name] is not None:
            return map(Annotation, as_captions(record[name], self.column))
        fields = [f"{self.column}.txt", *(DEFAULT_FIELDS if self.column == "caption" else ())]
        try:
            return map(Annotation, filter(None, find_captions(sample.files, fields)[1]))
        except NoCaption:
            return iter(())

    def parse(self, value: str | tuple[float, ...], key: str) -> Annotation:
        return Annotation(as_text(value, key))

    def generate(self, decoders: Decoders) -> Decoding[str]:
        return decoders.text()

    def score(self, made: str, true: str) -> float:
        return float(made == true)


class Answer(TextModality):
    """BAGEL's own text. No row holds it, and it answers the prompt."""

    def _read(self, sample: Sample, record: Mapping[str, Any]) -> Iterator[Annotation]:
        return iter(())

    def generate(self, decoders: Decoders) -> Decoding[str]:
        return decoders.answer()


class ImageModality(Modality):
    figure = "image_error"
    is_image = True

    def _read(self, sample: Sample, record: Mapping[str, Any]) -> Iterator[Annotation]:
        members = sample.visit.members
        stems = [self.column, self.column.lower(), *([""] if self.name == RGB else [])]
        by_stem = {field.rpartition(".")[0]: field for field in members if is_image(field)}
        if field := next(filter(None, map(by_stem.get, stems)), None):
            member = members[checked_image(field, members, self.max_pixels)]
            yield Annotation(StoredImage(field, (member.width, member.height)))
        elif any(f"{stem}.0".removeprefix(".") in by_stem for stem in stems):
            raise SkipSample(f"it has several images for {self.name}, not one")

    def parse(self, value: str | tuple[float, ...], key: str) -> Annotation:
        return Annotation(prompt_image(as_text(value, key), key))

    def generate(self, decoders: Decoders) -> Decoding[Image]:
        return decoders.image()

    def score(self, made: Image, true: Image) -> float:
        resized = np.asarray(true.resize(made.size, Resampling.BICUBIC))
        return abs(np.asarray(made, float) - resized).mean() / 255


class CodeModality(Modality):
    figure = "code_accuracy"

    @property
    def ids(self) -> np.ndarray:
        """Of its codes."""
        return self.vocabulary.codes[self.owner]

    def codes(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.ids, ids)

    def _read(self, sample: Sample, record: Mapping[str, Any]) -> Iterator[Annotation]:
        """They may be nested, as the rows of a grid are."""
        if (value := self._structured(sample, record)) is None:
            return
        size, length = len(self.ids), self.settings.length
        value = int(value) if isinstance(value, str) and value.isdecimal() else value  # in a CSV
        codes = np.array(value, dtype=object).ravel()
        is_sound = (type(n) in (int, float) and 0 <= n < size and not n % 1 for n in codes)
        if len(codes) != length or not all(is_sound):
            raise SkipSample(f"its '{self.column}' is not {length} whole numbers below {size}")
        yield Annotation(self.ids[codes.astype(np.int64)])

    def parse(self, value: str | tuple[float, ...], key: str) -> Annotation:
        codes, size, length = as_numbers(value), len(self.ids), self.settings.length
        if len(codes) != length or not np.isin(codes, range(size)).all():
            raise UserError(f"{key} should be {length} codes below {size}.")
        return Annotation(self.ids[codes.astype(np.int64)])

    def may_follow(self, written: Sequence[int]) -> np.ndarray | None:
        return self.ids if len(written) < (self.settings.length or 0) else None

    def generate(self, decoders: Decoders) -> Decoding[np.ndarray]:
        return decoders.codes(self.may_follow, guided_by="images")

    def score(self, made: np.ndarray, true: np.ndarray) -> float:
        return float((made == true).mean())

    def show(self, annotation: Annotation, backdrop: Callable[[], Image]) -> dict[str, Image | str]:
        return {"": json.dumps(self.codes(annotation.value).tolist())}
