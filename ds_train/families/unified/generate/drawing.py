"""Drawing and editing: the flow from noise to a picture, under text and image guidance."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ds_train.families.unified.data.segments import Latents
from ds_train.families.unified.generate.context import Context, Runner
from ds_train.families.unified.recipe import Renorm, UnifiedSample
from ds_train.objectives.solvers import solve


class Contexts(NamedTuple):
    full: Context
    without_text: Context
    without_images: Context


class Guidance(NamedTuple):
    text: float
    image: float
    interval: tuple[float, float]
    renorm: Renorm
    renorm_min: float

    @classmethod
    def of(cls, settings: UnifiedSample, has_image: bool) -> "Guidance":
        image = settings.image_guidance
        return cls(
            settings.guidance,
            (2.0 if has_image else 1.0) if image is None else image,
            settings.guidance_interval or (0.0 if has_image else 0.4, 1.0),
            settings.renorm or ("text_channel" if has_image else "global"),
            settings.renorm_min,
        )

    def applies_at(self, t: float) -> bool:
        low, high = self.interval
        return (self.text, self.image) != (1, 1) and (low < t or not low) and t <= high

    def apply(self, full: Tensor, without_text: Tensor, without_images: Tensor) -> Tensor:
        """Each is [tokens, features]."""
        guided = without_text + self.text * (full - without_text)
        if self.renorm == "text_channel":
            guided = self._capped(guided, full, dim=(1,))
        guided = without_images + self.image * (guided - without_images)
        if self.renorm in ("global", "channel"):
            guided = self._capped(guided, full, dim=(0, 1) if self.renorm == "global" else (1,))
        return guided

    def _capped(self, guided: Tensor, full: Tensor, dim: tuple[int, ...]) -> Tensor:
        limit, norm = (torch.linalg.vector_norm(v, dim=dim, keepdim=True) for v in (full, guided))
        return guided * (limit / (norm + 1e-8)).clamp(self.renorm_min, 1)


def draw_latents(
    runner: Runner, contexts: Contexts, start: Latents, guidance: Guidance, settings: UnifiedSample
) -> Tensor:
    """[tokens, features]. A class token is integrated beside them, and then dropped."""
    # A context that a scale of 1 cancels, or that equals another, is not run.
    needed = [
        contexts.full,
        contexts.without_text if guidance.text != 1 else contexts.full,
        contexts.without_images if guidance.image != 1 else contexts.full,
    ]
    distinct = list({id(context): context for context in needed}.values())
    places = [[id(each) for each in distinct].index(id(context)) for context in needed]
    plain, guided = runner.denoiser(distinct[:1], start), runner.denoiser(distinct, start)
    assert start.noise is not None and start.class_noise is not None
    shapes = [start.noise.shape, (1, len(start.class_noise))]

    def parts_of(state: Tensor) -> list[Tensor]:
        flat = state.split([math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(flat, shapes, strict=True)]

    def velocity(state: Tensor, clarity: float) -> Tensor:
        """The solvers run from noise at 0, and the model's time and velocity the other way."""
        latents, classes = parts_of(state)
        is_guided = guidance.applies_at(1 - clarity)
        outputs = (guided if is_guided else plain)(latents, classes, 1 - clarity)
        parts = [part for part in (outputs.velocity, outputs.class_velocity) if part is not None]
        if is_guided:
            by_context = (part.chunk(len(distinct)) for part in parts)
            parts = [guidance.apply(*(each[place] for place in places)) for each in by_context]
        return -torch.cat([part.flatten() for part in parts])

    noise = torch.cat([torch.from_numpy(x).flatten() for x in (start.noise, start.class_noise)])
    end = solve(settings.solver, velocity, noise.to(runner.device), settings.steps, settings.shift)
    return parts_of(end)[0]
