"""Makes the meta device quicker. Most of its operators work out their shapes in Python."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ALIASING = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh"}  # unmarked


class RememberedShapes(TorchDispatchMode):
    """Every block repeats the calls of the first."""

    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[object, Any] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func._schema.is_mutable or func.overloadpacket.__name__ in _ALIASING:
            return func(*args, **kwargs)
        key = func, _described(args), _described(list(kwargs.items()))
        if (layout := self._layouts.get(key)) is not None:
            shape, strides, dtype = layout
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._layouts[key] = result.shape, result.stride(), result.dtype
        return result


def _described(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value), value  # 1 and 1.0 are equal, but promote differently
