"""Compares the weights that a run would start from with its model, by names and shapes."""

from typing import NamedTuple

from torch import nn

from ds_train.checkpoint.pretrained import NeedsDownload, headers_only
from ds_train.checkpoint.weights import stored_parameters, stored_tensors
from ds_train.errors import UserError
from ds_train.trainer.start import Start


class Comparison(NamedTuple):
    lines: list[str]
    refusal: UserError | None = None
    """With which training would end."""


def compare_weights(start: Start, model: nn.Module) -> Comparison:
    """`model` may be on the meta device."""
    shapes = {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}
    parameters, lines = stored_parameters(model), list[str]()
    frozen = [name for name, parameter in parameters.items() if not parameter.requires_grad]
    try:
        if start.checkpoint:
            start.check_shapes(shapes)
            return Comparison([f"those of {start.checkpoint.path}", *start.describe_resuming()[1:]])
        with headers_only():
            start.initial_weights(shapes, parameters, frozen, lines.append)
    except NeedsDownload as reason:
        return Comparison([f"not compared with the model. {reason}"])
    except UserError as error:
        return Comparison(["would be refused, as the error below says"], error)
    return Comparison(lines or ["drawn at random"])
