"""Lumina's loss: flow matching on each image, and on its pooled latents."""

from collections.abc import Collection

import torch
from torch import nn

from ds_train.families.lumina.encoders import Inputs
from ds_train.families.lumina.recipe import LuminaRecipe
from ds_train.family import Losses
from ds_train.objectives import flow


def term_weights(recipe: LuminaRecipe) -> dict[str, float]:
    pooled = recipe.flow.pooled_weight
    return {"flow": 1.0, "pooled": pooled} if pooled else {"flow": 1.0}


def flow_losses(model: nn.Module, inputs: Inputs, terms: Collection[str]) -> Losses:
    latents, noise, t, captions, layout, places, mask = inputs
    noisy = flow.noised(latents, noise, t[layout.image_of_patch, None])
    velocity = model(noisy, t, captions, layout)
    errors = flow.image_errors(velocity, latents, noise, layout.image_of_patch, len(t), mask)

    shape = (len(terms), len(t) // len(terms))  # [terms, images]
    sums, binned, per_sample = {}, {}, {}
    for term, term_errors, times in zip(terms, errors.view(shape), t.view(shape), strict=True):
        sums[term] = term_errors.sum()
        binned[f"loss_by_time/{term}"] = flow.bin_by_time(term_errors, times)
        per_sample[term] = torch.stack([term_errors[places], torch.ones_like(times)])
    return Losses(sums, binned, per_sample)
