"""Sampling a flow from noise at time 0 to data at time 1: solvers, and classifier-free guidance."""

import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ds_train.generation.batching import Decoding
from ds_train.objectives.flow import shift_time

Velocity = Callable[[Tensor, float], Decoding[Tensor]]


def solve(
    solver: str, velocity: Velocity, noise: Tensor, steps: int, shift: float
) -> Decoding[Tensor]:
    start = 0.001 if solver == "dpm" else 0.0  # DPM-Solver takes the logarithm of the time
    times = [shift_time(start + (1 - start) * step / steps, shift) for step in range(steps)]
    times.append(1.0)
    if solver == "dpm":
        return (yield from _dpm_solver(velocity, noise, times))
    x = noise
    for t, t_next in itertools.pairwise(times):
        slope = yield from _SLOPES[solver](velocity, x, t, t_next - t)
        x = x + (t_next - t) * slope
    return x


def _euler(velocity: Velocity, x: Tensor, t: float, dt: float) -> Decoding[Tensor]:
    return velocity(x, t)


def _midpoint(velocity: Velocity, x: Tensor, t: float, dt: float) -> Decoding[Tensor]:
    slope = yield from velocity(x, t)
    return (yield from velocity(x + dt / 2 * slope, t + dt / 2))


def _runge_kutta(velocity: Velocity, x: Tensor, t: float, dt: float) -> Decoding[Tensor]:
    k1 = yield from velocity(x, t)
    k2 = yield from velocity(x + dt / 2 * k1, t + dt / 2)
    k3 = yield from velocity(x + dt / 2 * k2, t + dt / 2)
    k4 = yield from velocity(x + dt * k3, t + dt)
    return (k1 + 2 * k2 + 2 * k3 + k4) / 6


_SLOPES = {"euler": _euler, "midpoint": _midpoint, "rk4": _runge_kutta}


def _dpm_solver(velocity: Velocity, x: Tensor, times: list[float]) -> Decoding[Tensor]:
    """Second-order multistep DPM-Solver++ (Lu et al., 2022); first order at both ends."""
    previous: tuple[Tensor, float] | None = None
    for t, t_next in itertools.pairwise(times):
        slope = yield from velocity(x, t)
        estimate = data = x + (1 - t) * slope
        if t_next < 1:
            stride = math.log(t_next / (1 - t_next)) - math.log(t / (1 - t))
            if previous is not None:
                last_data, last_stride = previous
                estimate = data + (data - last_data) * stride / (2 * last_stride)
            previous = data, stride
        noise_kept = (1 - t_next) / (1 - t)
        x = noise_kept * x + (t_next - noise_kept * t) * estimate
    return x


def guide(
    conditional: Tensor,
    unconditional: Tensor,
    scale: float,
    norm: Literal["cap", "rows", "none"],
    cap: float,
) -> Tensor:
    """Away from one condition. All are [images, channels, height, width]."""
    guided = torch.lerp(unconditional, conditional, scale)
    if norm == "none":
        return guided
    dims = (1, 2, 3) if norm == "cap" else (3,)
    wanted, actual = (torch.linalg.vector_norm(v, 2, dims, True) for v in (conditional, guided))
    ratio = wanted / actual.clamp(min=1e-12)
    return guided * ((cap * ratio).clamp(max=1) if norm == "cap" else ratio)


class DualGuidance(NamedTuple):
    """Away from the text, and then away from the given images."""

    text: float
    image: float
    renorm: Literal["global", "channel", "text_channel", "none"]
    renorm_min: float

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
