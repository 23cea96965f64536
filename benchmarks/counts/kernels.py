"""Makes the meta device choose the operators that a real device would."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.nn.attention import flex, sdpa
from ds_train.nn.cross_entropy import CHUNK_ELEMENTS
from ds_train.nn.layers import RMSNorm

from . import rms_norm

aten = torch.ops.aten


@contextmanager
def operators_of(device: str) -> Iterator[None]:
    """`device` is `cuda` or `cpu`."""
    attention = _cuda_attention if device == "cuda" else _cpu_attention
    with ExitStack() as changes:
        changes.enter_context(patch.dict(CHUNK_ELEMENTS, cuda=CHUNK_ELEMENTS[device]))
        changes.enter_context(patch.object(F, "scaled_dot_product_attention", attention))
        if device == "cpu":  # which shares key heads, where the meta device repeats them
            changes.enter_context(patch.object(sdpa, "with_heads", lambda x, _: x))
        else:
            changes.enter_context(patch.object(flex, "flex_attention", _flex_attention))
            changes.enter_context(patch.object(RMSNorm, "forward", rms_norm.forward))
        yield


def _cuda_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    if query.shape[1] != key.shape[1]:  # nn/attention/sdpa.py does this itself on CUDA
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if attn_mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal)[0]
    bias = _additive(attn_mask, query).expand(*query.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]


def _cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    bias = None if attn_mask is None else _additive(attn_mask, query)
    attend = aten._scaled_dot_product_flash_attention_for_cpu
    return attend(query, key, value, 0.0, is_causal, attn_mask=bias)[0]


def _additive(mask: Tensor, query: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, query.new_full((), -torch.inf))


# Flex attention's kernels are Triton templates, which Inductor cannot lower without a GPU. Like
# them, this operator is one launch each way, fuses with nothing, and keeps its output and inputs.


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
    return _flex(query, key, value)[0]


@torch.library.custom_op("counting::flex_attention", mutates_args=())
def _flex(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    raise NotImplementedError("it has shapes alone")


@torch.library.custom_op("counting::flex_attention_backward", mutates_args=())
def _flex_backward(inputs: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    raise NotImplementedError("it has shapes alone")


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _backward(ctx: Any, of_output: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    *inputs, output, log_sums = ctx.saved_tensors
    dots = (output.float() * of_output.float()).sum(dim=-1)  # Inductor also leaves this outside
    return tuple(_flex_backward(inputs, [of_output, log_sums, dots]))


_flex.register_autograd(_backward, setup_context=_keep)
_flex.register_fake(
    lambda query, *_: (torch.empty_like(query), query.new_empty(query.shape[:3], dtype=torch.float))
)
_flex_backward.register_fake(lambda inputs, _: [torch.empty_like(each) for each in inputs])
