"""RMSNorm that keeps only its input and a scale for each row, on any device."""

from typing import Any

import torch
from torch import Tensor, nn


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
