"""Compares the weights that a new run would start from with its model, by names and shapes."""

from typing import Any, NamedTuple

from torch import nn

from ds_train.checkpoint.pretrained import NeedsDownload, headers_only
from ds_train.checkpoint.weights import stored_parameters, stored_tensors
from ds_train.errors import UserError
from ds_train.family import Family
from ds_train.trainer.initial import initial_weights, open_init_from, with_backbones


class Comparison(NamedTuple):
    lines: list[str]
    refusal: UserError | None = None
    """With which training would end."""


def compare_weights(family: Family[Any], model: nn.Module) -> Comparison:
    """`model` may be on the meta device."""
    shapes = {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}
    lines: list[str] = []
    try:
        with headers_only():
            given = open_init_from(family)
            weights = initial_weights(family, given, shapes, stored_parameters(model), lines.append)
            with_backbones(weights, family.backbones() if given is None else {}, lines.append)
    except NeedsDownload as reason:
        return Comparison([f"not compared with the model. {reason}"])
    except UserError as error:
        return Comparison(["would be refused, as the error below says"], error)
    return Comparison(lines or ["drawn at random"])
