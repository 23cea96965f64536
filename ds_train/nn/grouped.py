"""A matmul in which each group of rows has a weight of its own, in a few launches on any GPU.

PyTorch's has a kernel only for bf16 on Hopper and on data-centre Blackwell. Elsewhere it reads the
groups' sizes back, and launches a matmul for each of hundreds of experts.
"""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ds_train.errors import first_line

logger = logging.getLogger(__name__)


@torch.library.custom_op("ds_train::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[rows, width], [groups, columns, width], and where each group's rows end."""
    if not _has_kernel(x, weight.shape[1]):
        groups = zip(x.tensor_split(ends[:-1].tolist()), weight, strict=True)
        return torch.cat([rows @ own.T for rows, own in groups])
    if kernels := _own_kernels(x):
        return kernels.linear(x, weight, ends)
    return torch._grouped_mm(x.contiguous(), weight.mT, ends).contiguous()


@torch.library.custom_op("ds_train::grouped_weight_gradient", mutates_args=())
def _weight_gradient(of_out: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    if not _has_kernel(x, of_out.shape[1]):
        cuts = ends[:-1].tolist()
        groups = zip(of_out.tensor_split(cuts), x.tensor_split(cuts), strict=True)
        return torch.stack([own.T @ rows for own, rows in groups])
    if kernels := _own_kernels(x):
        return kernels.weight_gradient(of_out, x, ends)
    return torch._grouped_mm(of_out.contiguous().T, x.contiguous(), ends).contiguous()


def _has_kernel(x: Tensor, columns: int) -> bool:
    """All of them need some rows, of whole multiples of 16 bytes, and on a GPU at least Ampere."""
    is_too_old = x.is_cuda and torch.cuda.get_device_capability(x.device)[0] < 8
    return bool(len(x)) and not (x.shape[1] % 8 or columns % 8 or is_too_old)


def _own_kernels(x: Tensor) -> Any:
    """None where PyTorch's is the one to use."""
    if not x.is_cuda or x.dtype.itemsize != 2:
        return None
    major, _ = torch.cuda.get_device_capability(x.device)
    is_native = major in (9, 10) and x.dtype == torch.bfloat16
    return None if is_native else _triton_kernels(x.device, x.dtype)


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
