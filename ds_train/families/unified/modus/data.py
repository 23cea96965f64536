"""A source that has a target: from a row's annotations to its segments."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ds_train.data.records.images import decode_image
from ds_train.data.records.reduced import LazyImage, Resizable
from ds_train.data.samples import Sample, Visit
from ds_train.data.shards import RowFilter
from ds_train.errors import FilteredOut, SkipSample
from ds_train.families.unified.data.batches import SegmentMaker, sample_time
from ds_train.families.unified.data.planning import (
    PlannedLatents,
    PlannedPatches,
    PlannedSegment,
    PlannedText,
    count_tokens,
)
from ds_train.families.unified.data.segments import Latents, Segment
from ds_train.families.unified.data.sources import SamplePlan
from ds_train.families.unified.modus.modalities.base import Annotation, Modality, StoredImage
from ds_train.families.unified.modus.modalities.masks import Masks
from ds_train.families.unified.modus.packing import ModalText
from ds_train.families.unified.modus.recipe import ModusSource
from ds_train.families.unified.modus.tasks import (
    ASKING,
    TELLING,
    VALUE,
    Pick,
    TaskPlanner,
    instruction,
    record_of,
)
from ds_train.families.unified.recipe import IMAGE_COLUMNS, TextSection
from ds_train.generation.prompts import Case, Prompt


class AnyToAnySource:
    def __init__(self, tasks: TaskPlanner, maker: SegmentMaker, source: ModusSource) -> None:
        self._tasks, self._maker, self._source = tasks, maker, source
        self._recipe = tasks.recipe

    @property
    def picture_columns(self) -> tuple[str, ...]:
        modalities = self._tasks.modalities.values()
        return (*IMAGE_COLUMNS, *(m.column for m in modalities if m.settings.layout == "picture"))

    def measure_key(self) -> str:
        """It does not depend on the target, so the sources over one table share their measures."""
        model = self._recipe.model.model_dump(include={"modalities", "coordinate_bins"})
        tokens = self._maker.vocabulary.fingerprint
        return json.dumps(["modus 1", tokens, model, self._recipe.data.max_pixels])

    def measure(self, sample: Sample) -> Sequence[int]:
        return self._tasks.measure(sample)

    def row_filter(self) -> RowFilter | None:
        is_passing = self._recipe.data.missing_target == "pass"
        return self._tasks.row_filter(self._source) if is_passing else None

    def plan(self, visit: Visit) -> SamplePlan:
        chosen = self._tasks.choose(visit, rng := visit.rng())
        segments = [each for _, each in self._tasks.plan(chosen, rng)]
        if (total := count_tokens(segments)) > (limit := self._recipe.chat.max_tokens):
            raise FilteredOut(f"its {total:,} tokens exceed chat.max_tokens ({limit:,})")
        # The summary then shows at a glance which conditions the data really has.
        return SamplePlan(
            segments, f"to {self._source.target}", f"from {chosen[0][0].modality.name}"
        )

    def encode(self, sample: Sample) -> list[Segment]:
        chosen = self._tasks.choose(sample.visit, rng := sample.visit.rng())
        planned = self._tasks.plan(chosen, rng)
        picks = list(dict.fromkeys(pick for pick, _ in planned))
        decode = partial(LazyImage, may_reduce=self._recipe.data.reduced_decoding)
        found = read_picks(sample, picks, decode, rng)
        return [make_segment(self._maker, p.modality, found[p], each, rng) for p, each in planned]

    def remarks(self, sample: Sample) -> Sequence[str]:
        return ()

    def case(self, sample: Sample) -> Case:
        if sample.visit.problem:
            raise SkipSample(sample.visit.problem)
        chosen = self._tasks.choose(sample.visit, rng := sample.visit.rng())
        found = read_picks(sample, [pick for each in chosen for pick in each], decode_image, rng)
        return Case(Prompt([*found.values()][-1].words, entry=sample), is_assessed=True)


def read_picks(
    sample: Sample,
    picks: Sequence[Pick],
    decode: Callable[[bytes], Resizable],
    rng: np.random.Generator,
) -> dict[Pick, Annotation]:
    """With their images decoded or painted."""
    record, found = record_of(sample), {}
    for pick in picks:
        value, words = pick.modality.annotations(sample, record)[pick.number]
        if isinstance(value, StoredImage):
            value = decode(sample.files[value.field])
        elif isinstance(value, Masks):
            value = value.painted(rng)
        found[pick] = Annotation(value, words)
    return found


def make_segment(
    maker: SegmentMaker,
    modality: Modality,
    annotation: Annotation,
    planned: PlannedSegment,
    rng: np.random.Generator,
) -> Segment:
    """Training and sampling share it."""
    recipe, markers = maker.planner.recipe, modality.vocabulary.markers[modality.owner]
    if isinstance(planned, PlannedText):
        if planned.option == VALUE:
            return _value_tokens(modality, annotation.value, planned, recipe.text)
        wording = {ASKING: modality.asking, TELLING: modality.telling}.get(planned.option)
        return maker.prompt(
            wording(annotation.words) if wording else instruction(modality, planned.option)
        )
    if isinstance(planned, PlannedPatches):
        return replace(maker.seen(annotation.value, planned.grid), ids=markers)
    if isinstance(planned, PlannedLatents):
        clean = Latents(markers, planned.grid, maker.canvas(annotation.value, planned.grid, rng))
        return (
            maker.noised(clean, sample_time(recipe.flow, rng), rng) if planned.is_target else clean
        )
    return planned


def _value_tokens(
    modality: Modality, value: str | np.ndarray, planned: PlannedText, settings: TextSection
) -> ModalText:
    start, end = modality.vocabulary.markers[modality.owner]
    inner = modality.vocabulary.encode(value) if isinstance(value, str) else value
    ids = np.concatenate([[start], inner, [end]])
    count = 0 if planned.answer is None else len(ids) - 1
    weights = np.full(count, (len(ids) - 1) ** -0.5 if settings.reduction == "square" else 1.0)
    return ModalText(ids, "causal", np.arange(count), ids[1 : count + 1], weights, modality.owner)
