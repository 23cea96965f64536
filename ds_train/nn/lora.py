"""A linear layer with a low-rank adapter. Its parameters have the names that peft's files use."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoraLinear(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int, scale: float) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        layer.requires_grad_(False)
        self.weight, self.bias, self.scale = layer.weight, layer.bias, scale
        self.lora_A = nn.Linear(layer.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, layer.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        down, up = self.lora_A.weight, self.lora_B.weight
        if torch.compiler.is_compiling():  # it fuses the sum into whatever reads it
            low = _scaled(F.linear(x, down), self.scale)
            return F.linear(x, self.weight, self.bias) + F.linear(low, up)
        rows = x.reshape(-1, self.in_features)
        output = _Adapted.apply(rows, self.weight, self.bias, down, up, self.scale)
        return output.view(*x.shape[:-1], self.out_features)


def _scaled(low: Tensor, scale: float) -> Tensor:
    return low if scale == 1 else low * scale


class _Adapted(torch.autograd.Function):
    """An adapter costs memory traffic, not arithmetic. So the scale applies to the narrow rows,
    and the skinny matmuls add into the wide ones, which peft scales and adds in passes apart."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        low, output = _scaled(F.linear(x, down), scale), F.linear(x, weight, bias)
        ctx.save_for_backward(x, low, weight, down, up)  # low: [rows, rank]
        ctx.scale = scale
        # Selective checkpointing keeps the result of a matmul that does not widen, unchanged.
        add = output.addmm_ if output.shape[1] > x.shape[1] else output.addmm
        return add(low, up.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, weight, down, up), (of_output,) = ctx.saved_tensors, gradients
        # With the rank first in `up` and in its gradient, a CPU is two to three times as fast.
        of_low = _scaled(F.linear(of_output, up.T.contiguous()), ctx.scale)
        of_x = (of_output @ weight).addmm_(of_low, down) if ctx.needs_input_grad[0] else None
        return of_x, None, None, of_low.T @ x, (low.T @ of_output).T, None
