"""Writes safetensors a piece at a time, byte for byte as the library does.

Its own writer needs all tensors in memory at once, and shows no progress until it has finished.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CODES = {  # in the order of the file, which keeps every tensor aligned
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_BYTES_AT_ONCE = 2**22
_BYTES_PER_SYNC = 2**28  # or one last fsync would take as long as the whole file, with no progress


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    values: Iterable[Tensor]
    """In row-major order, in pieces of any size and type."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Entry":
        return cls(tensor.dtype, tuple(tensor.shape), [tensor])


def safetensors_bytes(
    entries: Mapping[str, Entry], metadata: Mapping[str, str] | None = None
) -> Iterator[bytes | memoryview]:
    names = sorted(entries, key=lambda name: (list(_CODES).index(entries[name].dtype), name))
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        dtype, shape, _ = entries[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for dtype, _, values in map(entries.__getitem__, names):
        for tensor in values:
            for piece in tensor.detach().reshape(-1).split(_BYTES_AT_ONCE // dtype.itemsize):
                yield piece.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data


def save_file(
    entries: Mapping[str, Entry], path: Path, on_progress: Callable[[], None] = lambda: None
) -> str:
    """Returns the file's SHA-256, once it is on the disk."""
    digest, unsynced = hashlib.sha256(), 0
    with path.open("wb") as file:
        for piece in safetensors_bytes(entries):
            file.write(piece)
            digest.update(piece)
            if (unsynced := unsynced + len(piece)) >= _BYTES_PER_SYNC:
                os.fsync(file.fileno())
                unsynced = 0
            on_progress()
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()
