"""Frozen weights in 8 or 4 bits, which are dequantized for each matmul, forward and backward.

`int8` has a scale for each row, as in LLM.int8() (Dettmers et al., 2022). `nf4` has one for each
32 elements of a row. No scale spans two rows, so a rank can quantize its share of a tensor alone.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_train.checkpoint.format import Slice
from ds_train.checkpoint.weights import LazyTensor
from ds_train.nn import nf4
from ds_train.nn.grouped import grouped_linear
from ds_train.recipe.option_schema import Quantization

_ELEMENTS_AT_ONCE = 2**25


class QuantizedWeight(nn.Module):
    """A linear layer's [outputs, inputs], or [experts, outputs, inputs].

    Both parameters are integers, so that ZeRO partitions them like any others, and never rounds
    them to the training precision. `scales` holds the bits of fp32 numbers.
    """

    def __init__(self, like: Tensor, kind: Quantization) -> None:
        super().__init__()
        self.shape = tuple(like.shape)
        *rows, width = self.shape
        blocks = 1 if kind == "int8" else math.ceil(width / nf4.BLOCK)
        size, dtype = (
            (width, torch.int8) if kind == "int8" else (blocks * nf4.BLOCK // 2, torch.uint8)
        )
        self.codes = nn.Parameter(like.new_empty(*rows, size, dtype=dtype), False)
        self.scales = nn.Parameter(like.new_empty(*rows, blocks, dtype=torch.int32), False)
        self._row_sizes = size, blocks

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """[rows, inputs], and for experts where each one's rows end."""
        return quantized_linear(x, self.codes, self.scales, ends, self.shape[-1], False)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return dequantize(self.codes, self.scales, self.shape[-1], dtype)

    def load(
        self,
        source: LazyTensor,
        dtype: torch.dtype,
        device: torch.device,
        held: Sequence[Slice] = (),
        first: int = 0,
    ) -> None:
        """Quantizes `source`, as `dtype` rounds it, from its element `first` on.

        `held` is what this rank has of the codes and of the scales, if not all.
        """
        held = held or [Slice(each.data.view(-1), 0) for each in (self.codes, self.scales)]
        width = self.shape[-1]
        spans = [
            (start // size, math.ceil((start + len(values)) / size))
            for (values, start), size in zip(held, self._row_sizes, strict=True)
            if len(values)
        ]
        low, high = min((s[0] for s in spans), default=0), max((s[1] for s in spans), default=0)
        for row in range(low, high, step := max(_ELEMENTS_AT_ONCE // width, 1)):
            rows = source.flat_part(first + row * width, min(step, high - row) * width).read()
            pieces = quantize(rows.view(-1, width).to(dtype).to(device).float(), self.codes.dtype)
            for piece, (values, start) in zip(pieces, held, strict=True):
                offset = row * piece.shape[1] - start
                inside = piece.view(-1)[max(-offset, 0) : max(len(values) - offset, 0)]
                values[max(offset, 0) :][: len(inside)].copy_(inside)


class QuantizedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, kind: Quantization) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = QuantizedWeight(layer.weight, kind), layer.bias

    def forward(self, x: Tensor) -> Tensor:
        output = self.weight(x.reshape(-1, self.in_features))
        output = output if self.bias is None else output + self.bias
        return output.view(*x.shape[:-1], self.out_features)


def quantized_weights(model: nn.Module) -> dict[str, QuantizedWeight]:
    """By the names of the tensors that they stand for."""
    return {name: each for name, each in model.named_modules() if isinstance(each, QuantizedWeight)}


def quantize(rows: Tensor, code_type: torch.dtype) -> tuple[Tensor, Tensor]:
    """[rows, width] in fp32 -> each row's codes and scales."""
    if code_type == torch.int8:
        largest = rows.abs().amax(dim=1, keepdim=True)
        codes = (rows * (127 / largest)).nan_to_num_(0, 0, 0).round_().to(torch.int8)
        scales = largest / 127
    else:
        padded = F.pad(rows, (0, -rows.shape[1] % nf4.BLOCK))
        codes, scales = nf4.encode(padded.view(-1, nf4.BLOCK))
    return codes.view(len(rows), -1), scales.view(len(rows), -1).view(torch.int32)


@torch.library.custom_op("ds_train::dequantize", mutates_args=())
def dequantize(codes: Tensor, scales: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    scales = scales.view(torch.float32)
    if codes.dtype == torch.int8:  # one kernel, which rounds only the product
        return torch.mul(codes, scales, out=torch.empty_like(codes, dtype=dtype))
    blocks = nf4.decode(codes.view(-1, nf4.BLOCK // 2), scales.view(-1, 1), dtype)
    return blocks.view(*codes.shape[:-1], -1)[..., :width].contiguous()


@torch.library.custom_op("ds_train::quantized_linear", mutates_args=())
def quantized_linear(
    x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor | None, width: int, is_transposed: bool
) -> Tensor:
    """One operator, so that neither autograd nor the compiler keeps the dequantized weight."""
    if not len(x):  # an idle expert is called too
        return _empty_output(x, codes, scales, ends, width, is_transposed)
    weight = dequantize(codes, scales, width, x.dtype)
    weight = weight.mT if is_transposed else weight
    return x @ weight.T if ends is None else grouped_linear(x, weight, ends)


def _empty_output(
    x: Tensor, codes: Tensor, _scales: Tensor, _ends: Tensor | None, width: int, is_transposed: bool
) -> Tensor:
    return x.new_empty(x.shape[0], width if is_transposed else codes.shape[-2])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ends, ctx.width, ctx.is_transposed = inputs
    ctx.save_for_backward(codes, scales, ends)


def _backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
    of_x = quantized_linear(of_output, *ctx.saved_tensors, ctx.width, not ctx.is_transposed)
    return of_x, None, None, None, None, None


quantized_linear.register_autograd(_backward, setup_context=_keep)
quantized_linear.register_fake(_empty_output)
dequantize.register_fake(
    lambda codes, _, width, dtype: codes.new_empty(*codes.shape[:-1], width, dtype=dtype)
)
