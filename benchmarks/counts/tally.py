"""Counts the operators that run on the meta device, which stands for the GPU."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .counts import Counts
from .operators import cost_of, name_of, tensors_in

aten = torch.ops.aten
META = torch.device("meta")
_WAIT = Counts(host_waits=1)


class Tally(TorchDispatchMode):
    """Run the work once and `reset`, before the run that counts."""

    def __init__(self) -> None:
        super().__init__()
        self.by_name: dict[str, Counts] = defaultdict(Counts)
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would leave every block eager

    @property
    def total(self) -> Counts:
        return sum(self.by_name.values(), Counts())

    def reset(self) -> None:
        self.by_name.clear()

    def add(self, name: str, counts: Counts) -> None:
        self.by_name[name] += counts

    def notice_uploads(self, inputs: Iterable[Tensor]) -> None:
        """`torch.tensor(values, device=...)` and indexing by a list copy from the host and wait.

        No operator shows it on the meta device, but they leave a storage that no operator made.
        """
        for each in inputs:
            if each.is_meta and each.untyped_storage() not in self._storages:
                self._storages.add(each.untyped_storage())
                self.add("a tensor of the host's values", _WAIT)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in(args, kwargs)
        self.notice_uploads(inputs)
        if (read := _read_back(func, args, kwargs)) is not None:
            self.add(name_of(func), _WAIT)
            return read
        result = func(*args, **kwargs)
        outputs = [each for each in tensors_in(result) if each.is_meta]
        self._storages.update(each.untyped_storage() for each in outputs)
        if outputs or any(each.is_meta for each in inputs):
            self.add(name_of(func), cost_of(func, args, kwargs, result))
        if outputs and _is_blocking_upload(func, args, kwargs):
            self.add(name_of(func), _WAIT)
        return result


def _read_back(func: Any, args: Any, kwargs: Any) -> Any:
    """Zeros in place of the values that the meta device lacks, if the host asks for any."""
    if func is aten._local_scalar_dense.default and args[0].is_meta:
        return torch.zeros((), dtype=args[0].dtype).item()
    is_to_host = func is aten._to_copy.default and kwargs.get("device", META) != META
    if is_to_host and args[0].is_meta:
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
    return None


def _is_blocking_upload(func: Any, args: Any, kwargs: Any) -> bool:
    if func is aten._to_copy.default:
        return args[0].is_cpu and not kwargs.get("non_blocking")
    if func is aten.copy_.default:
        return args[1].is_cpu and not any(args[2:])
    return False
