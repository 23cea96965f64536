"""A picture's time in training. As published, 1 is noise; the shared flow runs the other way."""

import math

import numpy as np

from ds_train.families.unified.recipe import FlowSection
from ds_train.objectives import flow

_MARGIN = 1e-6


def draw_time(settings: FlowSection, rng: np.random.Generator) -> float:
    return noise_level(_unshifted(settings, rng), settings.shift)


def noise_level(drawn: float, shift: float) -> float:
    return 1 - flow.shift_time(1 - drawn, shift)


def _unshifted(settings: FlowSection, rng: np.random.Generator) -> float:
    match settings.timesteps:
        case "logit_norm":
            return flow.draw_logit_normal(rng)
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
