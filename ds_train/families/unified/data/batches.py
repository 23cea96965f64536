"""From a sample's plan to its segments, with their noise and their times."""

import math
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ds_train.data.augmentation.captions import varied_caption
from ds_train.data.augmentation.images import image_of, is_flipped, mask_weights, read_mask
from ds_train.data.records.reduced import LazyImage, Resizable
from ds_train.data.samples import Sample
from ds_train.families.unified.data.documents import DocumentReader, Task
from ds_train.families.unified.data.planning import (
    PlannedLatents,
    PlannedPatches,
    PlannedText,
    SamplePlanner,
)
from ds_train.families.unified.data.segments import Grid, Latents, Segment, Text, VaeImage, VitImage
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.model.network import Branches
from ds_train.families.unified.recipe import FlowSection
from ds_train.objectives import flow

_MARGIN = 1e-6


@dataclass(frozen=True)
class SegmentMaker:
    planner: SamplePlanner
    vocabulary: Vocabulary
    branches: Branches
    latent_patch: int

    def encode(self, sample: Sample) -> list[Segment]:
        rng, planner, flips = sample.visit.rng(), self.planner, is_flipped(sample.visit)
        planned = planner.plan(sample.visit, rng)
        entries = DocumentReader(sample, planner.recipe).entries(Task(sample.visit.measures[0]))

        @cache
        def image(field: str) -> Resizable:
            own = image_of(sample, field, planner.recipe.data.reduced_decoding)
            size = sample.visit.members[field].width, sample.visit.members[field].height
            # A rejected image is planned as its chosen one, and must not be stretched to that.
            return (
                own.cover_and_crop(size) if planner.recipe.preference and own.size != size else own
            )

        @cache
        def canvas(field: str, grid: Grid) -> VaeImage:
            return self.canvas(image(field), grid, rng, flips)

        segments: list[Segment] = []
        for each in planned:
            if isinstance(each, PlannedText):
                text = entries[each.entry].options[each.option]
                if each.answer is None:
                    segments.append(self.prompt(varied_caption(text, sample.visit)))
                else:
                    ids = self.vocabulary.encode(text)
                    segments += planner.answers.segments(ids, each.answer, rng)
            elif isinstance(each, PlannedPatches):
                segments.append(self.seen(image(each.field), each.grid))
            elif isinstance(each, PlannedLatents):
                markers, mask = self.vocabulary.image_markers, self._mask(sample, each, flips)
                clean = Latents(markers, each.grid, canvas(*each[:2]), mask=mask)
                segments.append(
                    self.noised(clean, sample_time(planner.recipe.flow, rng), rng)
                    if each.is_target
                    else clean
                )
            else:
                segments.append(each)
        return segments

    def prompt(self, text: str) -> Text:
        return Text(self.vocabulary.framed(text), self.planner.answers.mode)

    def seen(self, image: Resizable, grid: Grid) -> VitImage:
        return VitImage(self.vocabulary.image_markers, self.planner.sizers.vit.pixels(image, grid))

    def canvas(
        self, image: Resizable, grid: Grid, rng: np.random.Generator, flips: bool = False
    ) -> VaeImage:
        def pixels_of(image: Resizable) -> np.ndarray:
            pixels = self.planner.sizers.latents.pixels(image, grid)
            return pixels[:, ::-1].copy() if flips else pixels

        pixels, other_pixels = pixels_of(image), None
        if (vae := self.planner.recipe.encoders.vae) is None:
            return VaeImage(pixels, None)
        shape = (vae.channels, *(side * self.latent_patch for side in grid))
        if isinstance(image, LazyImage):
            other = LazyImage(image.content, not image.may_reduce, image.ignores_alpha)
            other_pixels = partial(pixels_of, other)
        return VaeImage(pixels, rng.standard_normal(shape, np.float32), other_pixels=other_pixels)

    def noised(self, clean: Latents, t: float, rng: np.random.Generator) -> Latents:
        noise = rng.standard_normal((math.prod(clean.grid), self.branches.latent_width), np.float32)
        class_noise = rng.standard_normal(self.branches.reg_width, np.float32)
        return replace(clean, mode="noise", t=t, noise=noise, class_noise=class_noise)

    def _mask(self, sample: Sample, planned: PlannedLatents, flips: bool) -> np.ndarray | None:
        if not (mask := read_mask(sample, planned.field, self.planner.recipe.data.max_pixels)):
            return None
        rows, columns = (side * self.latent_patch for side in planned.grid)
        weights = mask_weights(mask, (columns, rows))
        return weights[:, ::-1].copy() if flips else weights


def sample_time(settings: FlowSection, rng: np.random.Generator) -> float:
    return flow_time(_noise_level(settings, rng), settings.shift)


def flow_time(noise_level: float, shift: float) -> float:
    """The recipe's keys describe noise levels. The network reads its own in fp32, so the time is
    rounded to match."""
    return 1 - float(np.float32(1 - flow.shift_time(1 - noise_level, shift)))


def _noise_level(settings: FlowSection, rng: np.random.Generator) -> float:
    match settings.timesteps:
        case "logit_norm":
            return flow.sample_logit_normal(rng)
        case "pure_noise":
            return 1.0
        case "mix":
            share = 0.5 if settings.mix_uniform is None else settings.mix_uniform
            return rng.random() if rng.random() < share else 1.0
        case "linear":
            drawn = math.sqrt(rng.random())
        case "mode":  # Esser et al., 2024
            r = rng.random()
            drawn = 1 - r - (settings.mode_scale or 0) * (math.cos(math.pi * r / 2) ** 2 - 1 + r)
    return min(max(drawn, _MARGIN), 1 - _MARGIN)
