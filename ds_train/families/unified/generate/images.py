"""Generating and editing: the flow from noise to an image, under text and image guidance."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ds_train.families.unified.data.batches import SegmentMaker
from ds_train.families.unified.data.segments import Latents, Segment, Text
from ds_train.families.unified.generate.runner import Runner
from ds_train.families.unified.recipe import UnifiedSample
from ds_train.generation.batching import Decoding
from ds_train.generation.flow import DualGuidance, solve
from ds_train.generation.kv_cache import KVCache


class Contexts(NamedTuple):
    full: KVCache
    without_text: KVCache
    without_images: KVCache


class Guidance(NamedTuple):
    scales: DualGuidance
    interval: tuple[float, float]
    """Of noise levels, as the recipe states it."""

    @classmethod
    def of(cls, settings: UnifiedSample, has_image: bool) -> "Guidance":
        image = settings.image_guidance
        scales = DualGuidance(
            settings.guidance,
            (2.0 if has_image else 1.0) if image is None else image,
            settings.renorm or ("text_channel" if has_image else "global"),
            settings.renorm_min,
        )
        return cls(scales, settings.guidance_interval or (0.0 if has_image else 0.4, 1.0))

    def applies_at(self, t: float) -> bool:
        (low, high), is_on = self.interval, (self.scales.text, self.scales.image) != (1, 1)
        return is_on and (low < 1 - t or not low) and 1 - t <= high


def sample_latents(
    runner: Runner, contexts: Contexts, start: Latents, guidance: Guidance, settings: UnifiedSample
) -> Decoding[Tensor]:
    """[tokens, features]. A class token is integrated beside them, and then dropped."""
    # A context that a scale of 1 cancels, or that equals another, is not run.
    needed = [
        contexts.full,
        contexts.without_text if guidance.scales.text != 1 else contexts.full,
        contexts.without_images if guidance.scales.image != 1 else contexts.full,
    ]
    distinct = list({id(context): context for context in needed}.values())
    places = [[id(each) for each in distinct].index(id(context)) for context in needed]
    assert start.noise is not None and start.class_noise is not None
    shapes = [start.noise.shape, (1, len(start.class_noise))]

    def parts_of(state: Tensor) -> list[Tensor]:
        flat = state.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(flat, shapes, strict=True)]

    def velocity(state: Tensor, t: float) -> Decoding[Tensor]:
        latents, classes = parts_of(state)
        is_guided, image = guidance.applies_at(t), replace(start, t=t, noise=None)
        replies = yield [
            runner.request(context, image, keeps=False)._replace(state=(latents, classes))
            for context in (distinct if is_guided else distinct[:1])
        ]
        parts = replies[0].velocities
        if is_guided:
            by_part = zip(*(replies[place].velocities for place in places), strict=True)
            parts = [guidance.scales.apply(*each) for each in by_part]
        return torch.cat([part.flatten() for part in parts])

    noise = torch.cat([torch.from_numpy(x).flatten() for x in (start.noise, start.class_noise)])
    steps, shift = settings.steps, settings.shift
    end = yield from solve(settings.solver, velocity, noise.to(runner.device), steps, shift)
    return parts_of(end)[0]


def read_contexts(
    runner: Runner, given: list[Segment], maker: SegmentMaker, settings: UnifiedSample
) -> Decoding[Contexts]:
    """Text guidance leaves out the last text, and image guidance every image."""
    last = max(number for number, each in enumerate(given) if isinstance(each, Text))
    before = yield from runner.read(given[:last])
    full = yield from runner.read(given[last:], before)
    negative = [maker.prompt(settings.negative_prompt)] if settings.negative_prompt else []
    without_text = yield from runner.read([*negative, *given[last + 1 :]], before)
    texts = [each for each in given if isinstance(each, Text)]
    without_images = (yield from runner.read(texts)) if len(texts) < len(given) else full
    return Contexts(full, without_text, without_images)
