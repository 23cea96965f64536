"""Layers that the families share, and transformers' own layers run on packs."""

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


class RMSNorm(nn.RMSNorm):
    """CUDA has a fused kernel, and a compiler makes one. Elsewhere PyTorch would pass over the rows
    about twice as often as this does, and keep them twice."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or torch.compiler.is_compiling():
            return super().forward(x)
        return _Normalised.apply(x, self.weight, self.eps)


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (length.square() / x.shape[-1] + eps).rsqrt()  # [..., 1], in fp32
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, gain, scale = ctx.saved_tensors
        of_output = gradients[0].float()
        products = (of_output * x).flatten(0, -2)  # [rows, width]
        through_scale = (products @ gain.float()).view_as(scale) * scale**3 / -x.shape[-1]
        of_x = (of_output * gain).mul_(scale).addcmul_(x, through_scale)
        of_gain = (scale.flatten() @ products).to(gain.dtype) if ctx.needs_input_grad[1] else None
        return of_x.to(x.dtype), of_gain, None
