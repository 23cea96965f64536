"""The memory of one micro-batch, found by running it on the meta device, which computes nothing."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ds_train.distributed.choice import Recompute, blocks_of
from ds_train.distributed.layout.meta_model import META
from ds_train.distributed.layout.shapes import RememberedShapes
from ds_train.family import Family
from ds_train.nn.execution.recompute import Forward
from ds_train.nn.execution.transfer import to_device

aten = torch.ops.aten


class Peak(NamedTuple):
    plain: int
    widening: int
    """If ZeRO copies each gradient to fp32 before it reduces it."""


def peak_bytes(family: Family[Any], model: nn.Module, batch: Any, recompute: Recompute) -> Peak:
    """Through the frozen encoders, the forward pass and the backward pass."""
    blocks: dict[Tensor, object] = {
        each: block for block in blocks_of(model, family) for each in block.parameters()
    }
    arrived: dict[object, list[Tensor]] = defaultdict(list)
    while_reducing: dict[object, int] = {}

    def take_gradient(parameter: Tensor) -> None:
        """ZeRO takes a block's gradients together, once the last has arrived."""
        unit, parameter.grad = blocks.get(parameter, parameter), None
        (own := arrived[unit]).append(parameter)
        copy = torch.float32.itemsize * max(each.numel() for each in own)
        while_reducing[unit] = tally.live + sum(each.nbytes for each in own) + copy

    with ExitStack() as changes, _FusedAttention(), RememberedShapes(), _Tally() as tally:
        for number, block in enumerate(blocks_of(model, family)):
            block.forward = recompute.wrapped(_fusing_attention(block.forward), number)
            changes.callback(delattr, block, "forward")
        for parameter in model.parameters():
            if parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(take_gradient)
                changes.callback(hook.remove)
        with torch.no_grad():
            inputs = family.prepare(to_device(batch, META))
        loss = sum(family.losses(model, inputs).sums.values(), torch.zeros((), device=META))
        loss.backward()
    return Peak(tally.peak, max([tally.peak, *while_reducing.values()]))


class _Tally(TorchDispatchMode):
    """Counts the bytes of every storage that an operation makes, for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.live = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            if args[0].dtype == torch.bool:
                return False  # transformers asks whether it may leave a mask out
            raise NotImplementedError("the model reads the value of a tensor")
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        given = _storages(tree_leaves((args, kwargs)))
        for key, storage in _storages(tree_leaves(result)).items():
            if key not in given:
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _release(self, num_bytes: int) -> None:
        self.live -= num_bytes


def _storages(values: Iterable[Any]) -> dict[int, torch.UntypedStorage]:
    storages = (v.untyped_storage() for v in values if isinstance(v, Tensor) and v.is_meta)
    return {id(storage): storage for storage in storages}


class _FusedAttention(TorchFunctionMode):
    """The meta device would choose the kernel that keeps a score for every pair of tokens."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is F.scaled_dot_product_attention
        return (_fused_attention if is_attention else func)(*args, **(kwargs or {}))


def _fusing_attention(forward: Forward) -> Forward:
    """The backward pass, in which a block is recomputed, runs outside all such modes."""

    def fused(*args: Any, **kwargs: Any) -> Tensor:
        with _FusedAttention():
            return forward(*args, **kwargs)

    return fused


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    if (shared := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(shared, -3), value.repeat_interleave(shared, -3)
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask)[0]
