"""Hands a micro-batch from a worker to its rank in one piece of shared memory.

Through the worker's pipe, every byte would be copied several times, in the rank. PyTorch's own
sharing takes a file descriptor for each tensor, and room in /dev/shm, of which a container has
64 MB. A file made by `memfd_create` lies in no file system.
"""

import itertools
import mmap
import os
import pickle
import resource
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FEWEST_SHARED_BYTES = 2**18  # fewer are quicker through the pipe
_ALIGNMENT = 64


def allow_many_files() -> None:
    """Each micro-batch holds a descriptor, and a step can have more than the usual 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@dataclass(frozen=True)
class AsArray:
    """Is pickled as a buffer, and unpickled as a tensor on that buffer's memory."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        flat = self.tensor.detach().reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        return _as_tensor, (flat.view(torch.uint8).numpy(), self.tensor.dtype, self.tensor.shape)


def _as_tensor(content: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    if not content.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(content).view(dtype).view(shape)


class Handover:
    """Is unpickled as the value that it was made of, whose tensors must be wrapped in `AsArray`."""

    def __init__(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        self._buffers = [buffer.raw() for buffer in buffers]

    def __reduce__(self) -> tuple[Any, ...]:
        sizes = [buffer.nbytes for buffer in self._buffers]
        if sum(sizes) < _FEWEST_SHARED_BYTES:
            return _from_copies, (self._pickled, [bytes(buffer) for buffer in self._buffers])
        with os.fdopen(os.memfd_create("micro-batch"), "wb") as file:
            file.truncate(_starts(sizes)[-1])
            for start, buffer in zip(_starts(sizes), self._buffers, strict=False):
                file.seek(start)
                file.write(buffer)
            return _from_shared_memory, (self._pickled, sizes, DupFd(file.fileno()))


def _starts(sizes: list[int]) -> list[int]:
    return list(itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def _from_copies(pickled: bytes, contents: list[bytes]) -> Any:
    return pickle.loads(
        pickled, buffers=[np.frombuffer(each, np.uint8).copy() for each in contents]
    )


def _from_shared_memory(pickled: bytes, sizes: list[int], descriptor: Any) -> Any:
    with os.fdopen(descriptor.detach(), "r+b") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0))  # it lasts as long as any of its tensors
    spans = zip(_starts(sizes), sizes, strict=False)
    return pickle.loads(pickled, buffers=[memory[start : start + size] for start, size in spans])
