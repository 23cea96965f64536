"""Counts what a step sends, computes and holds, from the operators that it calls."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import ProcessGroup
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.counts.operators import cost_of, name_of, tensors_in
from ds_train.distributed.layout.meta_model import META

aten = torch.ops.aten
_KINDS = {
    "_allgather_base_": "gathered",
    "allgather_": "gathered",
    "_reduce_scatter_base_": "reduced",
    "allreduce_": "reduced",
    "reduce_": "reduced",
    "alltoall_base_": "exchanged",
}


class Meter(TorchDispatchMode):
    """Every storage on the meta device counts for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.reset()

    def reset(self) -> None:
        self.peak, self.flops, self.calls = self.live, 0.0, 0
        self.sent = Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.calls += 1
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()  # so no overflow
        result = func(*args, **kwargs)
        if func.namespace == "c10d" and name_of(func) in _KINDS:
            self.sent[_KINDS[name_of(func)]] += _bytes_sent(name_of(func), args)
        elif "mm" in (name := name_of(func)) or name.endswith(("_linear", "weight_gradient")):
            counts = cost_of(func, args, kwargs, result)
            self.flops += counts.large_flops + counts.skinny_flops
        if func is aten.zeros_like.default and kwargs.get("device") == META:
            self._known.add(result.untyped_storage())  # how stage 2 keeps a weight's shape
        for tensor in tensors_in(result):
            self._hold(tensor)
        return result

    def _hold(self, tensor: Tensor) -> None:
        if tensor.is_meta and (storage := tensor.untyped_storage()) not in self._known:
            self._known.add(storage)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, num_bytes: int) -> None:
        self.live -= num_bytes


def _bytes_sent(name: str, args: Any) -> float:
    """By each rank of a ring. All-to-alls count a rank's own rows, which is the mean over ranks."""
    group = next(each for each in args if isinstance(each, torch.ScriptObject))
    ranks = ProcessGroup.unbox(group).size()
    sizes = [sum(t.nbytes for t in tensors_in(each)) for each in args if tensors_in(each)]
    whole = min(sizes) if name == "alltoall_base_" else max(sizes)
    return whole * (ranks - 1) / ranks * (2 if name == "allreduce_" else 1)
