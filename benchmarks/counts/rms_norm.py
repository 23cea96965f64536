"""RMSNorm as on CUDA, where it is one operator. The meta device would make it several."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import decompositions


def forward(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    return _norm(x.contiguous(), norm.weight, norm.eps)[0]


def _normalised(x: Tensor, gain: Tensor, eps: float | None) -> tuple[Tensor, Tensor]:
    return decompositions._fused_rms_norm(x, list(gain.shape), gain, eps)


def _gradients(
    of_output: Tensor, x: Tensor, scales: Tensor, gain: Tensor, wanted: list[bool]
) -> list[Tensor]:
    shape = list(gain.shape)
    found = decompositions._fused_rms_norm_backward(of_output, x, shape, scales, gain, wanted)
    return [each for each in found if each is not None]


_norm = torch.library.custom_op("counting::rms_norm", _normalised, mutates_args=())
_norm_backward = torch.library.custom_op("counting::rms_norm_backward", _gradients, mutates_args=())


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1], inputs[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, of_output: Tensor, _: None) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:2])
    found = iter(_norm_backward(of_output.contiguous(), *ctx.saved_tensors, wanted))
    return *(next(found) if is_wanted else None for is_wanted in wanted), None


_norm.register_autograd(_backward, setup_context=_keep)
_norm.register_fake(_normalised)
_norm_backward.register_fake(_gradients)

# The compiler opens the real operators with the same two functions.
DECOMPOSITIONS = {
    torch.ops.counting.rms_norm.default: _normalised,
    torch.ops.counting.rms_norm_backward.default: _gradients,
}
