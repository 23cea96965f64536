"""How a source's samples are measured, planned and encoded."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ds_train.data.augmentation.images import mask_field
from ds_train.data.index import Measurer
from ds_train.data.samples import Sample, Visit
from ds_train.data.shards import RowFilter
from ds_train.errors import FilteredOut, SkipSample
from ds_train.families.unified.data.batches import SegmentMaker
from ds_train.families.unified.data.cases import read_case
from ds_train.families.unified.data.documents import DocumentReader, Entry, Role, Task, to_measures
from ds_train.families.unified.data.planning import PlannedSegment
from ds_train.families.unified.data.segments import Segment
from ds_train.families.unified.recipe import IMAGE_COLUMNS, UnifiedSource
from ds_train.generation.prompts import Case


class SamplePlan(NamedTuple):
    segments: list[PlannedSegment]
    group: str
    bucket: str = ""
    """Both as in `Cost`. By default, the bucket is a range of lengths."""


class SourceReader(Measurer, Protocol):
    """Its methods are the family's of the same names, for one source."""

    def row_filter(self) -> RowFilter | None: ...

    def plan(self, visit: Visit) -> SamplePlan: ...

    def encode(self, sample: Sample) -> list[Segment]: ...

    def remarks(self, sample: Sample) -> Sequence[str]: ...

    def case(self, sample: Sample) -> Case: ...


class DocumentSource:
    """Captioned images, edits, interleaved documents, conversations and plain text."""

    picture_columns: tuple[str, ...] = IMAGE_COLUMNS

    def __init__(self, maker: SegmentMaker, source: UnifiedSource) -> None:
        self.recipe, self.vocabulary = maker.planner.recipe, maker.vocabulary
        self._maker, self._source, self.task = maker, source, source.task

    def measure_key(self) -> str:
        recipe, model = self.recipe, self.recipe.model
        reading = recipe.chat.model_dump(include={"question", "min_ratings", "max_tokens"})
        limits = [model.understanding, model.generation, recipe.data.max_pixels]
        reading |= self._source.model_dump(include=set(self._source.stated_image_keys()))
        return json.dumps(["unified 2", self.vocabulary.fingerprint, self.task, reading, limits])

    def measure(self, sample: Sample) -> Sequence[int]:
        reader, fields = DocumentReader(sample, self.recipe), list(sample.visit.members)
        entries = reader.entries(task := reader.task(self.task))
        if not self.recipe.model.generation and any(role == Role.DRAWN for role, _ in entries):
            raise FilteredOut("it has an image to generate, but model.generation is off")
        if task != Task.DRAW and (keys := self._source.stated_image_keys()):
            raise SkipSample(f"it is no captioned image, as its source's '{keys[0]}' needs")
        if task == Task.DRAW:
            mask_field(sample.visit, entries[-1].options[0], self.recipe.data.max_pixels)

        def measured(role: Role, option: str) -> int:
            return len(self.vocabulary.encode(option)) if role.is_text else fields.index(option)

        return to_measures(
            task, [Entry(role, [measured(role, o) for o in options]) for role, options in entries]
        )

    def row_filter(self) -> RowFilter | None:
        return None

    def plan(self, visit: Visit) -> SamplePlan:
        segments = self._maker.planner.plan(visit, visit.rng())
        return SamplePlan(segments, Task(visit.measures[0]).name.lower())

    def encode(self, sample: Sample) -> list[Segment]:
        return self._maker.encode(sample)

    def remarks(self, sample: Sample) -> Sequence[str]:
        if sample.visit.measures[0] != Task.DRAW:
            return ()
        prompt, _ = DocumentReader(sample, self.recipe).entries(Task.DRAW)
        return () if any(prompt.options) else ["blank"]

    def case(self, sample: Sample) -> Case:
        return read_case(sample, self.recipe, self.task)
