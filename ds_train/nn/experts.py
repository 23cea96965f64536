"""A layer's routed experts, in a few launches on any GPU.

PyTorch's grouped matmul has a kernel only for bf16 on Hopper and on data-centre Blackwell.
Elsewhere it reads the experts' loads back, and launches a matmul for each of hundreds of experts.
"""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from ds_train.errors import first_line
from ds_train.nn.rows import Permutation

IMPLEMENTATION = "ds_train"
logger = logging.getLogger(__name__)


def _experts(module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """What the layers call: [tokens, width], and two of [tokens, experts for each token]."""
    if hidden.is_cuda and hidden.dtype.itemsize == 2:
        major, _ = torch.cuda.get_device_capability(hidden.device)
        if major >= 8 and not (major in (9, 10) and hidden.dtype == torch.bfloat16):
            return with_own_kernels(module, hidden, chosen, shares)
    if hidden.is_meta and hidden.dtype != torch.bfloat16:  # PyTorch gives shapes for bf16 alone
        return with_own_kernels(module, hidden, chosen, shares)
    return grouped_mm_experts_forward(module, hidden, chosen, shares)


def with_own_kernels(module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    experts, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(module.num_experts, device=hidden.device)
    ends = torch.searchsorted(experts, numbers, right=True).int()  # [experts]
    by_expert = Permutation(order, order.argsort())
    rows = by_expert.apply(hidden[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1))
    gate, up = grouped_linear(rows, module.gate_up_proj, ends).chunk(2, dim=1)
    outputs = by_expert.undo(grouped_linear(module.act_fn(gate) * up, module.down_proj, ends))
    return (outputs.unflatten(0, chosen.shape) * shares[:, :, None]).sum(1).to(hidden.dtype)


@torch.library.custom_op("ds_train::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[rows, width], [groups, columns, width], and where each group's rows end."""
    if kernels := _triton_kernels(x.device, x.dtype):
        return kernels.linear(x, weight, ends)
    return torch._grouped_mm(x.contiguous(), weight.mT, ends).contiguous()


@torch.library.custom_op("ds_train::grouped_weight_gradient", mutates_args=())
def _weight_gradient(of_out: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    if kernels := _triton_kernels(x.device, x.dtype):
        return kernels.weight_gradient(of_out, x, ends)
    return torch._grouped_mm(of_out.contiguous().T, x.contiguous(), ends).contiguous()


@cache
def _triton_kernels(device: torch.device, dtype: torch.dtype) -> Any:
    """None unless they build here, which takes a C compiler, and compute a known case."""
    try:
        from ds_train.nn import grouped_kernels

        x = (torch.arange(80 * 16, device=device) % 3).view(80, 16).to(dtype)
        weight = (torch.arange(2 * 32 * 16, device=device) % 5).view(2, 32, 16).to(dtype)
        ends = torch.tensor([10, 80], dtype=torch.int32, device=device)
        out = grouped_kernels.linear(x, weight, ends)
        torch.testing.assert_close(out[10:], x[10:] @ weight[1].T)
        of_weight = grouped_kernels.weight_gradient(x, x, ends)
        torch.testing.assert_close(of_weight[1], x[10:].T @ x[10:])
    except Exception as error:  # Triton's errors share no base class
        logger.warning(f"Triton failed, so the experts run one by one: {first_line(error)}")
        return None
    return grouped_kernels


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    x, weight, ends = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, ends)


def _backward(ctx: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, ends = ctx.saved_tensors
    of_weight = None if x is None else _weight_gradient(of_out, x, ends)
    return grouped_linear(of_out, weight.mT, ends), of_weight, None


grouped_linear.register_autograd(_backward, setup_context=_keep)
grouped_linear.register_fake(lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[1]))
_weight_gradient.register_fake(
    lambda of_out, x, ends: x.new_empty(ends.shape[0], of_out.shape[1], x.shape[1])
)
ExpertsInterface.register(IMPLEMENTATION, _experts)
