"""Moves nested batches to the device, on streams that run beside the computation."""

from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any

import torch
from torch import Tensor


@cache
def copy_stream(device: torch.device, direction: str = "to the device") -> torch.cuda.Stream:
    """One for each direction, so that neither waits for the other."""
    return torch.cuda.Stream(device)


def to_device(value: Any, device: torch.device) -> Any:
    return map_leaves(Tensor, lambda tensor: tensor.to(device, non_blocking=True), value)


def to_device_overlapped(value: Any, device: torch.device) -> Any:
    """Copies on a stream of its own, while the GPU still works on the micro-batch before."""
    if device.type != "cuda":
        return value
    computing, copying = torch.cuda.current_stream(device), copy_stream(device)
    with torch.cuda.stream(copying):
        moved = to_device(value, device)
    computing.wait_stream(copying)
    map_leaves(Tensor, lambda tensor: tensor.record_stream(computing), moved)
    return moved


def map_leaves(kind: type | UnionType, function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each `kind` inside tuples, named tuples, lists and dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: map_leaves(kind, function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        rebuild = getattr(type(value), "_make", type(value))  # named tuples have _make
        return rebuild(map_leaves(kind, function, item) for item in value)
    return value
