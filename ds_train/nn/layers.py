"""Runs transformers' own layers on packs."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

Layer: type[nn.Module] = GradientCheckpointingLayer  # what their repeated layers all derive from
INITIAL_STD = 0.02


def run_layers(layers: Iterable[nn.Module], hidden: Tensor, **arguments: Any) -> Tensor:
    """[sequences, tokens, width], of which there may be none.

    These layers cannot take zero rows, yet a rank without any must run them with the other ranks.
    It runs one row of zeros and keeps none, which gives every weight a gradient of zero.
    """
    rows = hidden if hidden.numel() else F.pad(hidden.flatten(0, 1), (0, 0, 0, 1))[None]
    for layer in layers:
        rows = layer(rows, attention_mask=None, **arguments)
    return rows if hidden.numel() else rows[0, :0].view(hidden.shape)


def initial_value(name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    if len(shape) > 1:
        return INITIAL_STD * torch.randn(shape, generator=rng)
    return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
