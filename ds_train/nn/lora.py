"""A linear layer with a low-rank adapter. It computes what peft's does."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_train.checkpoint.lora import SHORTEST_ROW, row_lengths
from ds_train.nn.quantization import QuantizedWeight


class LoraLinear(nn.Module):
    weight: Tensor | QuantizedWeight

    def __init__(self, layer: nn.Linear, rank: int, scale: float, dora: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        layer.requires_grad_(False)
        self.weight, self.bias, self.rank, self.scale = layer.weight, layer.bias, rank, scale
        self.lora_A = nn.Linear(layer.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, layer.out_features, bias=False)
        self.lora_growth = _Vector(layer.out_features) if dora else None
        self.dropout: Tensor | None = None
        """[rows, rank]: the factors of the micro-batch at hand."""

    def forward(self, x: Tensor) -> Tensor:
        down, up, rows = self.lora_A.weight, self.lora_B.weight, x.reshape(-1, self.in_features)
        bias = None if self.lora_growth else self.bias
        dropout = self.dropout if len(rows) else None  # an idle expert is called too
        if isinstance(self.weight, QuantizedWeight):
            output = self.weight(rows) if bias is None else self.weight(rows) + bias
            output = output.addmm(_scaled(F.linear(rows, down), self.scale, dropout), up.T)
        elif torch.compiler.is_compiling():  # it fuses the sum into whatever reads it
            low = _scaled(F.linear(rows, down), self.scale, dropout)
            output = F.linear(rows, self.weight, bias) + F.linear(low, up)
        else:
            output = _Adapted.apply(rows, self.weight, bias, down, up, self.scale, dropout)
        if self.lora_growth:
            output = torch.addcmul(output, output, self._stretch(self.lora_growth.weight))
            output = output if self.bias is None else output + self.bias
        return output.view(*x.shape[:-1], self.out_features)

    def _stretch(self, growth: Tensor) -> Tensor:
        """[outputs]: DoRA's factor less 1, which 16 bits hold better than the factor itself.

        As in the paper, the adapted rows' lengths pass on no gradient. They follow from skinny
        matmuls, without the adapted weight being formed.
        """
        down, up = self.lora_A.weight.detach(), self.lora_B.weight.detach().float() * self.scale
        weight = self.weight
        weight = weight.dequantized(down.dtype) if isinstance(weight, QuantizedWeight) else weight
        frozen = row_lengths(weight)
        across = 2 * F.linear(weight, down).float() + up @ (down.float() @ down.float().T)
        adapted = (frozen.square() + (up * across).sum(dim=1)).clamp(min=SHORTEST_ROW**2).sqrt()
        return ((frozen - adapted + growth) / adapted).to(growth.dtype)


class _Vector(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))


def _scaled(low: Tensor, scale: float, dropout: Tensor | None) -> Tensor:
    low = low if scale == 1 else low * scale
    return low if dropout is None else low * dropout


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
        dropout: Tensor | None,
    ) -> Tensor:
        low, output = _scaled(F.linear(x, down), scale, dropout), F.linear(x, weight, bias)
        ctx.save_for_backward(x, low, weight, down, up)  # low: [rows, rank]
        ctx.scale, ctx.dropout = scale, dropout
        # Selective checkpointing keeps the result of a matmul that does not widen, unchanged.
        add = output.addmm_ if output.shape[1] > x.shape[1] else output.addmm
        return add(low, up.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, weight, down, up), (of_output,) = ctx.saved_tensors, gradients
        # With the rank first in `up` and in its gradient, a CPU is two to three times as fast.
        of_low = _scaled(F.linear(of_output, up.T.contiguous()), ctx.scale, ctx.dropout)
        of_x = (of_output @ weight).addmm_(of_low, down) if ctx.needs_input_grad[0] else None
        return of_x, None, None, of_low.T @ x, (low.T @ of_output).T, None, None
