"""What every kind of modality does: it is read from a row, generated, shown and scored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from PIL.Image import Image
from pydantic import ValidationError

from ds_train.data.records.buckets import Size
from ds_train.data.records.normalize import column_named
from ds_train.data.records.parsing import decode_text, unpacked
from ds_train.data.samples import Sample
from ds_train.errors import SkipSample, UserError
from ds_train.families.unified.modus.modalities.vocabulary import ModusVocabulary
from ds_train.families.unified.modus.recipe import ModusSample
from ds_train.families.unified.modus.recipe.registry import Slot
from ds_train.generation.batching import Decoding
from ds_train.generation.next_token import Grammar


class StoredImage(NamedTuple):
    """Among the sample's files."""

    field: str
    size: Size


class Annotation(NamedTuple):
    """One way to show a modality: a caption, a phrase's box, a category's masks."""

    value: Any
    """A text, the ids between the markers, or an image. A row's is `StoredImage` or `Masks`."""
    words: str = ""
    """The phrase or the category."""


class Decoders(Protocol):
    """The ways in which a chain can generate its next modality."""

    def answer(self) -> Decoding[str]: ...

    def text(self) -> Decoding[str]: ...

    def image(self) -> Decoding[Image]: ...

    def codes(
        self, may_follow: Grammar, guided_by: Literal["text", "images"]
    ) -> Decoding[np.ndarray]: ...

    @property
    def max_tokens(self) -> int: ...


class Modality(ABC):
    figure: ClassVar[str]
    """The name of its score."""
    is_image: ClassVar[bool] = False
    needs_words: ClassVar[bool] = False
    """Whether it is asked for by a phrase or a category."""
    is_grounding: ClassVar[bool] = False
    """As a target it always gets its phrase. As a condition, `tasks.phrase_dropout` applies."""
    drops_conditions: ClassVar[bool] = True
    """Whether `dropout` applies to its conditions, which trains guidance."""
    most_as_condition: ClassVar[int] = 1
    """How many of a row's annotations may be given."""

    def __init__(self, slot: Slot, vocabulary: ModusVocabulary, max_pixels: int) -> None:
        self.name, self.owner, self.settings, self.column = slot
        self.label, self.vocabulary, self.max_pixels = slot.label, vocabulary, max_pixels

    def annotations(self, sample: Sample, record: Mapping[str, Any]) -> list[Annotation]:
        """Empty if the row lacks it."""
        try:
            return list(self._read(sample, record))
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, [self.column, *problem["loc"]]))
            raise SkipSample(f"its '{place}' is malformed: {problem['msg']}") from None

    @abstractmethod
    def _read(self, sample: Sample, record: Mapping[str, Any]) -> Iterator[Annotation]: ...

    @abstractmethod
    def parse(self, value: str | tuple[float, ...], key: str) -> Annotation:
        """A value of `sample.conditions`."""

    @abstractmethod
    def generate(self, decoders: Decoders) -> Decoding[Any]:
        """An annotation's value."""

    @abstractmethod
    def score(self, made: Any, true: Any) -> float:
        """How close a generated value is to the true one."""

    def show(self, annotation: Annotation, backdrop: Callable[[], Image]) -> dict[str, Image | str]:
        """By the end of each part's name. The backdrop is an image to draw on."""
        return {"": annotation.value}

    def asking(self, words: str) -> str:
        """What precedes it as a target."""
        return f"[start grounding the phrase] {words}"

    def telling(self, words: str) -> str:
        """What precedes it as a condition."""
        return words

    def intermediate(self, settings: ModusSample) -> ModusSample:
        """The settings for a step of a chain that is not the last."""
        return settings

    def _structured(self, sample: Sample, record: Mapping[str, Any]) -> Any:
        """From the record, or from a file such as `a.dino.json`. None if it is empty."""
        value, field = None, f"{self.column.lower()}.json"
        if (name := column_named(self.column, record)) is not None:
            value = record[name]
        elif field in sample.files:
            value = decode_text(sample.files[field], field).strip()
        return None if (value := unpacked(value)) in ("", [], {}) else value


def as_text(value: str | tuple[float, ...], key: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{key} should be a text or an image's file, not a list.")
    return value


def as_numbers(value: str | tuple[float, ...]) -> np.ndarray:
    return np.array([] if isinstance(value, str) else value)
