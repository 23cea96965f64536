"""Rectified flow (Liu et al., 2022), with time running from noise at 0 to data at 1."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Time = TypeVar("Time", float, Tensor)


def sample_logit_normal(rng: np.random.Generator) -> float:
    return 1 / (1 + math.exp(-rng.standard_normal()))


def shift_time(t: Time, shift: float) -> Time:
    """A shift above 1 moves times toward the noise, where large images need more training."""
    return t / (t + shift * (1 - t))


def shift_for_length(num_tokens: float) -> float:
    """Its logarithm rises in a line from 0.5 at 256 tokens to 1.15 at 4,096."""
    return math.exp(0.5 + 0.65 * (num_tokens - 256) / 3840)


def noised(data: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    return torch.lerp(noise, data, t)


def image_errors(
    velocity: Tensor,
    data: Tensor,
    noise: Tensor,
    image_of_row: Tensor,
    num_images: int,
    mask: Tensor | None = None,
) -> Tensor:
    """Each packed image's mean squared error: [rows, features] -> [images].

    `mask` is [rows, latents of a patch]. The mean stays one over the whole image.
    """
    errors = (velocity.float() - (data - noise)).square()
    if mask is not None:
        errors = (errors.unflatten(1, (mask.shape[1], -1)) * mask[:, :, None]).flatten(1)
    errors = errors.mean(dim=1)
    zeros = errors.new_zeros(num_images)
    sizes = zeros.index_add(0, image_of_row, torch.ones_like(errors))
    return zeros.index_add(0, image_of_row, errors) / sizes


def packed_masks(masks: Sequence[Tensor | None], sizes: Sequence[int]) -> Tensor | None:
    """For `image_errors`, from each image's own. None if no image has one."""
    if not (widths := [mask.shape[1] for mask in masks if mask is not None]):
        return None
    pairs = zip(masks, sizes, strict=True)
    return torch.cat([torch.ones(rows, widths[0]) if m is None else m for m, rows in pairs])


def bin_by_time(
    errors: Tensor, t: Tensor, num_bins: int = 20, counted: Tensor | None = None
) -> Tensor:
    """[2, bins]: the sum and the count of the errors in equal bins of time."""
    bins = (t * num_bins).long().clamp(max=num_bins - 1)
    sums_and_ones = torch.stack([errors.detach(), torch.ones_like(errors)])
    if counted is not None:
        sums_and_ones = sums_and_ones * counted
    return errors.new_zeros(2, num_bins).index_add(1, bins, sums_and_ones)
