"""What one call of an operator costs on CUDA, from the shapes of its arguments."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from .counts import Counts

# With a side below this, a matmul waits for memory and not for arithmetic, as LoRA's do.
SKINNY = 128

_FREE = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh", "resize_", "set_"),
}
_MATMULS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}
_GROUPED = {"grouped_linear", "grouped_weight_gradient"}
_READING_NOTHING = {
    *("fill_", "zero_", "zeros_like", "ones_like", "full_like"),
    *("new_zeros", "new_ones", "new_full"),
}
_GATHERS = {"embedding", "gather", "index", "index_select"}
_SCATTERS = {"index_add", "index_copy", "index_put", "scatter", "scatter_add", "scatter_reduce"}

# These are estimates for operators that launch several kernels. `--check` tests them on a GPU.
_SORT = 8  # a radix sort of 64-bit keys, with its copies
_LAUNCHES = {
    "_varlen_attn": 2,  # it also zeroes a random state
    "_varlen_attn_backward": 3,  # the rows' dot products, the gradients, and the queries' cast
    "_scaled_dot_product_flash_attention_backward": 3,
    "_scaled_dot_product_efficient_attention_backward": 3,
    **dict.fromkeys(_GROUPED, 2),  # one lays out the groups
    "constant_pad_nd": 2,  # a fill and a copy, as are the next two
    "select_backward": 2,
    "slice_backward": 2,
    "convolution": 3,  # cuDNN changes layouts, and the bias is added apart
    "convolution_backward": 4,
    "cumsum": 2,
    "histc": 2,
    "topk": 2,
    "sort": _SORT,
    "embedding_dense_backward": _SORT + 6,
}
_FOREACH_TENSORS, _FOREACH_BLOCKS, _FOREACH_BLOCK = 64, 320, 2**16  # what one launch takes
_CAT_TENSORS = 128


def name_of(operator: OpOverload) -> str:
    return operator.overloadpacket.__name__


def is_free(operator: OpOverload) -> bool:
    """Views and allocations launch nothing."""
    return operator.is_view or torch.Tag.inplace_view in operator.tags or name_of(operator) in _FREE


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def cost_of(operator: OpOverload, args: Sequence[Any], kwargs: Any, result: Any) -> Counts:
    if is_free(operator):
        return Counts()
    name = name_of(operator)
    if name.startswith("_foreach_"):
        return _foreach(name, args, result)
    outputs = tensors_in(result)
    if not any(each.numel() for each in outputs):
        return Counts(calls=1)
    if name in _MATMULS:
        return _matmul(name, tensors_in(args), outputs[0])
    if name in _GROUPED or name == "quantized_linear":
        return _own_matmul(name, tensors_in(args), outputs[0])
    if "attention" in name or "_attn" in name:
        return _attention(name, tensors_in(args))
    inputs = tensors_in(args, {key: value for key, value in kwargs.items() if key != "out"})
    if name.rstrip("_") in _SCATTERS:
        return _scatter(name, args, inputs)
    read, written = _bytes(*inputs), _bytes(*outputs)
    if name in _READING_NOTHING:
        read = 0
    elif name == "copy_":
        read = _bytes(*inputs[1:])
    elif name in _GATHERS:
        read = min(_bytes(inputs[0]), written) + _bytes(*inputs[1:])
    launches = _LAUNCHES.get(name, 1)
    if name == "cat":
        launches = math.ceil(len(inputs) / _CAT_TENSORS)
    elif name.endswith("norm_backward") and any(args[-1][1:]):
        launches, read = 2, 2 * read  # the gain's gradient is a second pass over the rows
    return Counts(1, launches, other_bytes=read + written)


def _bytes(*tensors: Tensor) -> int:
    """A broadcast element is read once."""
    return sum(
        each.itemsize * math.prod(n for n, s in zip(each.shape, each.stride(), strict=True) if s)
        for each in tensors
        if each.numel()
    )


def _matmul(name: str, inputs: list[Tensor], output: Tensor) -> Counts:
    addend = inputs.pop(0) if "add" in name else None
    left, right = inputs[:2]
    sides = (*left.shape[-2:], right.shape[-1])
    flops = 2 * left.numel() * right.shape[-1]
    launches, other = _LAUNCHES.get(name, 1), 0
    if addend is not None and addend.dim() > 1:  # a bias is added by the matmul's own kernel
        other = _bytes(output)
        if not name.endswith("_"):  # cuBLAS adds in place, so the addend is copied first
            launches, other = launches + 1, other + _bytes(addend, output)
    if min(sides) >= SKINNY:
        return Counts(1, launches, other_bytes=other, large_flops=flops)
    return Counts(1, launches, other_bytes=other + _bytes(left, right, output), skinny_flops=flops)


def _own_matmul(name: str, inputs: list[Tensor], output: Tensor) -> Counts:
    flops = 2 * inputs[0].numel() * output.shape[-1]
    if name in _GROUPED:
        return Counts(1, _LAUNCHES[name], large_flops=flops)
    x, codes, scales, *ends = inputs
    weight = math.prod(codes.shape[:-2]) * x.shape[1] * output.shape[1] * x.itemsize
    return Counts(1, 2 + len(ends), other_bytes=_bytes(codes, scales) + weight, large_flops=flops)


def _attention(name: str, inputs: list[Tensor]) -> Counts:
    launches, other = _LAUNCHES.get(name, 1), 0
    if name == "_varlen_attn_backward":
        _, query, key, value, *_ = inputs
        if key.shape != query.shape:  # gradients come for every query head, and are then summed
            launches, other = launches + 2, _bytes(query, query, key, value)
    return Counts(1, launches, other_bytes=other)


def _scatter(name: str, args: Sequence[Any], inputs: list[Tensor]) -> Counts:
    target, *others = inputs
    launches, other = 1, _bytes(*others) + 2 * others[-1].numel() * target.itemsize
    if name.startswith("index_put") and any(args[3:4]):  # it accumulates, in sorted order
        launches += _SORT + 2
    if not name.endswith("_"):
        launches, other = launches + 1, other + 2 * _bytes(target)
    return Counts(1, launches, other_bytes=other)


def _foreach(name: str, args: Sequence[Any], result: Any) -> Counts:
    lists = [each for each in args if isinstance(each, list | tuple) and tensors_in(each)]
    is_overwriting = name in ("_foreach_copy_", "_foreach_zero_")
    outputs = tensors_in(result) or lists[0]
    other = _bytes(*tensors_in(lists[is_overwriting:]), *outputs)
    is_mixed = len({each.dtype for each in tensors_in(lists)}) > 1
    if is_mixed and not is_overwriting:  # CUDA falls back to a loop
        return Counts(1, len(outputs), other_bytes=other)
    blocks = sum(math.ceil(each.numel() / _FOREACH_BLOCK) for each in lists[0])
    launches = math.ceil(max(len(outputs) / _FOREACH_TENSORS, blocks / _FOREACH_BLOCKS))
    return Counts(1, launches, other_bytes=other)
