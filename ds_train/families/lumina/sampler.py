"""Drawing pictures from prompts, with classifier-free guidance."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ds_train.data.loader import to_device
from ds_train.families.lumina.layout import Layout
from ds_train.families.lumina.prompts import with_system_prompt
from ds_train.families.lumina.recipe import LuminaRecipe, LuminaSample
from ds_train.families.lumina.text import TextEncoder
from ds_train.nn.encoders.vae import ImageCodec, to_pictures
from ds_train.nn.patches import patchify, unpatchify
from ds_train.objectives.solvers import solve


def draw_pictures(
    model: nn.Module,
    text_encoder: TextEncoder,
    codec: ImageCodec,
    recipe: LuminaRecipe,
    prompts: Sequence[str],
) -> list[Image.Image]:
    pictures: list[Image.Image] = []
    for first in range(0, len(prompts), recipe.sample.batch_size):
        chunk = prompts[first : first + recipe.sample.batch_size]
        latents = _draw_latents(model, text_encoder, recipe, chunk, first)
        pictures += to_pictures(codec.decode(latents))
    return pictures


def sampling_texts(recipe: LuminaRecipe, prompts: Sequence[str]) -> tuple[list[str], str]:
    """The prompts as the encoder gets them, and the text that guidance steers away from."""
    system_prompt, negative = recipe.sampling_system_prompt(), recipe.sample.negative_prompt
    return (
        [with_system_prompt(system_prompt, prompt) for prompt in prompts],
        negative and with_system_prompt(system_prompt, negative),
    )


def guide(conditional: Tensor, unconditional: Tensor, settings: LuminaSample) -> Tensor:
    """All [pictures, channels, height, width]."""
    guided = torch.lerp(unconditional, conditional, settings.guidance)
    if settings.guidance_norm == "none":
        return guided
    dims = (1, 2, 3) if settings.guidance_norm == "cap" else (3,)
    wanted, actual = (torch.linalg.vector_norm(v, 2, dims, True) for v in (conditional, guided))
    ratio = wanted / actual.clamp(min=1e-12)
    if settings.guidance_norm == "cap":
        ratio = (settings.guidance_cap * ratio).clamp(max=1)
    return guided * ratio


def _draw_latents(
    model: nn.Module,
    text_encoder: TextEncoder,
    recipe: LuminaRecipe,
    prompts: Sequence[str],
    first_number: int,
) -> Tensor:
    settings, count = recipe.sample, len(prompts)
    patch = recipe.model.architecture().patch_size
    columns, rows = (side // recipe.patch_pixels for side in recipe.sample_size())
    positives, negative = sampling_texts(recipe, prompts)
    texts = [text_encoder.tokenize(text) for text in (*positives, negative)]
    features = text_encoder.encode(texts)
    device = features.device

    def layout_of(captions: list[int]) -> Layout:
        grids = [(rows, columns)] * len(captions)
        return to_device(Layout.of([len(text) for text in texts], captions, grids), device)

    plain, guided = layout_of([*range(count)]), layout_of([*range(count), *[count] * count])

    def predict(x: Tensor, t: float, layout: Layout) -> Tensor:
        velocity = model(patchify(x, patch), x.new_full((len(x),), t), features, layout)
        return unpatchify(velocity.float(), patch, rows, columns)

    def velocity(x: Tensor, t: float) -> Tensor:
        has_stopped = settings.guidance_until <= t and settings.guidance_until < 1
        if settings.guidance == 1 or has_stopped:
            return predict(x, t, plain)
        conditional, unconditional = predict(torch.cat([x, x]), t, guided).chunk(2)
        return guide(conditional, unconditional, settings)

    # Each picture has its own generator, so that it is the same whatever is drawn beside it.
    shape = (recipe.latent_channels, rows * patch, columns * patch)
    noise = [
        np.random.default_rng((settings.seed, first_number + number)).standard_normal(shape, "f4")
        for number in range(count)
    ]
    start = torch.from_numpy(np.stack(noise)).to(device)
    return solve(settings.solver, velocity, start, settings.steps, settings.shift)
