"""The loss terms: each one's sum over a pack, and its count."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_train.families.unified.data.encoders import Encoded
from ds_train.families.unified.data.packing import Batch
from ds_train.families.unified.model.network import Branches, Outputs
from ds_train.family import Losses
from ds_train.nn.cross_entropy import Scores
from ds_train.objectives import flow
from ds_train.objectives.next_token import sums_by_sample


class Term(NamedTuple):
    """A mean over items, which are tokens or images."""

    loss: str
    """Which of `item_losses` it takes."""
    counts: Tensor
    """[items]: how much each weighs."""
    samples: Tensor  # [items]


def terms_of(batch: Batch, branches: Branches) -> dict[str, Term]:
    images = batch.images
    is_target, samples = images.is_target.float(), images.sample_of_image
    terms = {"text": Term("text", batch.weights, batch.sample_of_output)}
    if branches.latent_width:
        terms["flow"] = Term("flow", is_target * _sizes(images.image_of_row, len(samples)), samples)
    if branches.repa_width:
        terms["repa"] = Term("repa", torch.ones_like(is_target), samples)
    if branches.reg_width:
        terms["reg"] = Term("reg", is_target, samples)
    return terms


def unified_losses(
    model: nn.Module, batch: Batch, encoded: Encoded, branches: Branches, terms: Mapping[str, Term]
) -> Losses:
    patches = batch.patches if branches.understanding else None
    latents = encoded.noised(batch.images) if branches.latent_width else None
    losses = item_losses(model(batch.stream, patches, latents), batch, encoded)
    sums, per_sample, binned = {}, {}, {}
    for name, (loss, counts, samples) in terms.items():
        weighted = losses[loss] * counts
        sums[name] = weighted.sum()
        per_sample[name] = sums_by_sample(weighted, counts, samples, batch.num_samples)
        if loss == "flow":
            bins = flow.bin_by_time(losses[loss], batch.images.t.float(), counted=counts > 0)
            binned[f"loss_by_time/{name}"] = bins
    return Losses(sums, binned, per_sample)


def item_losses(outputs: Outputs, batch: Batch, encoded: Encoded) -> dict[str, Tensor]:
    """For each item of each term. Those that weigh nothing keep their modules in the graph."""
    assert isinstance(outputs.text, Scores)
    images, losses = batch.images, {"text": outputs.text.loss}
    of_row, count = images.image_of_row, len(images.t)
    if outputs.velocity is not None:
        losses["flow"] = flow.image_errors(
            outputs.velocity, encoded.latents, images.noise, of_row, count, images.mask
        )
    features = encoded.features
    if outputs.class_velocity is not None:
        errors = outputs.class_velocity - (encoded.classes - images.class_noise)
        losses["reg"] = errors.square().mean(dim=1)
        features = torch.cat([features, encoded.classes])
        of_row = torch.cat([of_row, torch.arange(count, device=of_row.device)])
    if outputs.aligned is not None:
        cosines = F.cosine_similarity(outputs.aligned, features)
        losses["repa"] = -cosines.new_zeros(count).index_add(0, of_row, cosines)
        losses["repa"] = losses["repa"] / _sizes(of_row, count)
    return losses


def _sizes(image_of_row: Tensor, count: int) -> Tensor:
    ones = torch.ones_like(image_of_row, dtype=torch.float32)
    return ones.new_zeros(count).index_add(0, image_of_row, ones)
