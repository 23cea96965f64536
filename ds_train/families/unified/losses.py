"""The loss terms: each one's sum over a pack, and its count."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.families.unified.data.packing import Batch
from ds_train.families.unified.model.encoders import Clean
from ds_train.families.unified.model.network import Branches, Outputs
from ds_train.nn.cross_entropy import Scores
from ds_train.objectives import flow


class Term(NamedTuple):
    """A mean over items, which are tokens or pictures."""

    loss: str
    """Which of `item_losses` it takes."""
    counts: Tensor
    """[items]: how much each weighs."""
    samples: Tensor  # [items]


def terms_of(batch: Batch, branches: Branches) -> dict[str, Term]:
    pictures = batch.pictures
    is_target, samples = pictures.is_target.float(), pictures.sample_of_picture
    terms = {"text": Term("text", batch.weights, batch.sample_of_output)}
    if branches.latent_width:
        terms["flow"] = Term(
            "flow", is_target * _sizes(pictures.picture_of_row, len(samples)), samples
        )
    if branches.repa_width:
        terms["repa"] = Term("repa", torch.ones_like(is_target), samples)
    if branches.reg_width:
        terms["reg"] = Term("reg", is_target, samples)
    return terms


def item_losses(outputs: Outputs, batch: Batch, clean: Clean) -> dict[str, Tensor]:
    """For each item of each term. Those that weigh nothing keep their modules in the graph."""
    assert isinstance(outputs.text, Scores)
    pictures, losses = batch.pictures, {"text": outputs.text.loss}
    of_row, count = pictures.picture_of_row, len(pictures.t)
    if outputs.velocity is not None:  # it points from the picture to the noise
        losses["flow"] = flow.image_errors(
            -outputs.velocity, clean.latents, pictures.noise, of_row, count
        )
    features = clean.features
    if outputs.class_velocity is not None:
        errors = outputs.class_velocity - (pictures.class_noise - clean.classes)
        losses["reg"] = errors.square().mean(dim=1)
        features = torch.cat([features, clean.classes])
        of_row = torch.cat([of_row, torch.arange(count, device=of_row.device)])
    if outputs.aligned is not None:
        cosines = F.cosine_similarity(outputs.aligned, features)
        losses["repa"] = -cosines.new_zeros(count).index_add(0, of_row, cosines)
        losses["repa"] = losses["repa"] / _sizes(of_row, count)
    return losses


def _sizes(picture_of_row: Tensor, count: int) -> Tensor:
    ones = torch.ones_like(picture_of_row, dtype=torch.float32)
    return ones.new_zeros(count).index_add(0, picture_of_row, ones)
