"""Generating images from prompts, with classifier-free guidance."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ds_train.families.lumina.encoders import FrozenEncoders
from ds_train.families.lumina.model import PackIndex
from ds_train.families.lumina.recipe import LuminaRecipe
from ds_train.families.lumina.text_encoder import TextEncoder
from ds_train.generation.flow import guide, solve
from ds_train.nn.encoders.vae import to_images
from ds_train.nn.execution.transfer import to_device
from ds_train.nn.rows import patchify, unpatchify


def generate_images(
    model: nn.Module,
    encoders: FrozenEncoders,
    recipe: LuminaRecipe,
    prompts: Sequence[str],
) -> list[Image.Image]:
    images: list[Image.Image] = []
    for first in range(0, len(prompts), recipe.sample.batch_size):
        chunk = prompts[first : first + recipe.sample.batch_size]
        latents = _sample_latents(model, encoders.text, recipe, chunk, first)
        images += to_images(encoders.codec.decode(latents))
    return images


def _sample_latents(
    model: nn.Module,
    text_encoder: TextEncoder,
    recipe: LuminaRecipe,
    prompts: Sequence[str],
    first_number: int,
) -> Tensor:
    settings, count = recipe.sample, len(prompts)
    patch = recipe.model.architecture().patch_size
    columns, rows = (side // recipe.patch_pixels for side in recipe.sample_size())
    positives, negative = recipe.sampling_texts(prompts)
    texts = [text_encoder.tokenize(text) for text in (*positives, negative)]
    features = text_encoder.encode(texts)
    device = features.device

    def layout_of(captions: list[int]) -> PackIndex:
        grids = [(rows, columns)] * len(captions)
        return to_device(PackIndex.of([len(text) for text in texts], captions, grids), device)

    plain, guided = layout_of([*range(count)]), layout_of([*range(count), *[count] * count])

    def predict(x: Tensor, t: float, layout: PackIndex) -> Tensor:
        velocity = model(patchify(x, patch), x.new_full((len(x),), t), features, layout)
        return unpatchify(velocity.float(), patch, rows, columns)

    def velocity(x: Tensor, t: float) -> Tensor:
        has_stopped = settings.guidance_until <= t and settings.guidance_until < 1
        if settings.guidance == 1 or has_stopped:
            return predict(x, t, plain)
        conditional, unconditional = predict(torch.cat([x, x]), t, guided).chunk(2)
        return guide(
            conditional,
            unconditional,
            settings.guidance,
            settings.guidance_norm,
            settings.guidance_cap,
        )

    # Each image has its own generator, so that it is the same whatever is generated beside it.
    shape = (recipe.latent_channels, rows * patch, columns * patch)
    noise = [
        np.random.default_rng((settings.seed, first_number + number)).standard_normal(shape, "f4")
        for number in range(count)
    ]
    start = torch.from_numpy(np.stack(noise)).to(device)
    return solve(settings.solver, velocity, start, settings.steps, settings.shift)
