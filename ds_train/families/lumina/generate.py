"""Generating images from prompts, with classifier-free guidance."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ds_train.families.lumina.encoders import FrozenEncoders
from ds_train.families.lumina.model import PackIndex
from ds_train.families.lumina.recipe import LuminaRecipe
from ds_train.generation.batching import Decoding, Serve
from ds_train.generation.flow import guide, solve
from ds_train.nn.encoders.vae import to_images
from ds_train.nn.execution.transfer import to_device
from ds_train.nn.rows import patchify, unpatchify


class VelocityRequest(NamedTuple):
    patches: Tensor  # [tokens, features]
    t: float
    caption: Tensor  # [caption tokens, caption width]

    @property
    def tokens(self) -> int:
        return len(self.patches) + len(self.caption)


def generate_image(
    text: str, seed: int, encoders: FrozenEncoders, recipe: LuminaRecipe
) -> Decoding[Image.Image]:
    settings, patch, grid = recipe.sample, recipe.model.architecture().patch_size, _grid(recipe)
    (positive,), negative = recipe.sampling_texts([text])
    captions = [encoders.text.encode([encoders.text.tokenize(t)]) for t in (positive, negative)]

    def velocity(x: Tensor, t: float) -> Decoding[Tensor]:
        has_stopped = settings.guidance_until <= t and settings.guidance_until < 1
        shown = captions[:1] if settings.guidance == 1 or has_stopped else captions
        patches = patchify(x, patch)
        replies = yield [VelocityRequest(patches, t, caption) for caption in shown]
        conditional, *others = (unpatchify(rows, patch, *grid) for rows in replies)
        if not others:
            return conditional
        norm, cap = settings.guidance_norm, settings.guidance_cap
        return guide(conditional, others[0], settings.guidance, norm, cap)

    shape = (1, recipe.latent_channels, grid[0] * patch, grid[1] * patch)
    noise = np.random.default_rng((seed, 0)).standard_normal(shape, "f4")
    start = torch.from_numpy(noise).to(captions[0].device)
    latents = yield from solve(settings.solver, velocity, start, settings.steps, settings.shift)
    return to_images(encoders.codec.decode(latents))[0]


def server(model: nn.Module, recipe: LuminaRecipe, caption_width: int) -> Serve:
    device, grid = next(model.parameters()).device, _grid(recipe)
    features = recipe.model.architecture().patch_size ** 2 * recipe.latent_channels

    @lru_cache(maxsize=1)  # a batch keeps its layout from step to step
    def layout(lengths: tuple[int, ...]) -> PackIndex:
        return to_device(PackIndex.of(lengths, range(len(lengths)), [grid] * len(lengths)), device)

    def joined(rows: list[Tensor], width: int) -> Tensor:
        return torch.cat(rows) if rows else torch.empty(0, width, device=device)

    def serve(requests: Sequence[VelocityRequest]) -> Sequence[Tensor]:
        velocities = model(
            joined([each.patches for each in requests], features),
            to_device(torch.tensor([each.t for each in requests], dtype=torch.float32), device),
            joined([each.caption for each in requests], caption_width),
            layout(tuple(len(each.caption) for each in requests)),
        )
        return velocities.float().split([len(each.patches) for each in requests])

    return serve


def _grid(recipe: LuminaRecipe) -> tuple[int, int]:
    columns, rows = (side // recipe.patch_pixels for side in recipe.sample_size())
    return rows, columns
