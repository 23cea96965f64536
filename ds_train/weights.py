"""Tensors on disk, of which a rank reads only the range that it keeps."""

import itertools
import math
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ds_train.errors import UserError, first_line
from ds_train.pretrained import fetch, read_json

T = TypeVar("T")


class Chunk(NamedTuple):
    numel: int
    load: Callable[[], Tensor]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose elements, in row-major order, are those of its chunks one after another."""

    shape: tuple[int, ...]
    chunks: Sequence[Chunk]

    @classmethod
    def of(cls, shape: Sequence[int], load: Callable[[], Tensor]) -> "LazyTensor":
        return cls(tuple(shape), [Chunk(math.prod(shape), load)])

    @classmethod
    def stack_rows(cls, tensors: Sequence["LazyTensor"]) -> "LazyTensor":
        shape = (sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:])
        return cls(shape, [chunk for tensor in tensors for chunk in tensor.chunks])

    def reshaped(self, *shape: int) -> "LazyTensor":
        return LazyTensor(shape, self.chunks)

    def flat_part(self, start: int, numel: int) -> "LazyTensor":
        def load() -> Tensor:
            self.read_into(values := torch.empty(numel, dtype=torch.float32), start)
            return values

        return LazyTensor.of([numel], load)

    def split_rows(self, sizes: Sequence[int]) -> list["LazyTensor"]:
        row = math.prod(self.shape[1:])
        return [
            self.flat_part((stop - size) * row, size * row).reshaped(size, *self.shape[1:])
            for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)
        ]

    def read_into(self, out: Tensor, start: int = 0) -> None:
        """Fills the flat tensor `out` with the elements from `start` on."""
        chunk_start = 0
        for chunk in self.chunks:
            low = max(start, chunk_start)
            high = min(start + len(out), chunk_start + chunk.numel)
            if low < high:
                values = chunk.load().reshape(-1)[low - chunk_start : high - chunk_start]
                out[low - start : high - start].copy_(values)
            chunk_start += chunk.numel

    def read(self) -> Tensor:
        out = torch.empty(self.shape, dtype=torch.float32)
        self.read_into(out.view(-1))
        return out


Weights = Mapping[str, LazyTensor]


def map_tensor(path: Path, name: str) -> Tensor:
    """One tensor of a safetensors file, memory-mapped for as long as it is held."""
    try:
        with safe_open(path, framework="pt") as file:
            return file.get_tensor(name)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing or damaged: {first_line(error)}") from None


def open_weight_file(path: Path) -> dict[str, LazyTensor]:
    """A safetensors file, or a PyTorch state dict that holds nothing but tensors."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
            return {
                name: LazyTensor.of(shape, partial(map_tensor, path, name))
                for name, shape in shapes.items()
            }
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds more than tensors, so it is not safe to load.") from None
    except (SafetensorError, RuntimeError, OSError) as error:
        raise UserError(f"{path} is not a readable weight file: {first_line(error)}") from None
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise UserError(f"{path} is not a state dict of names and tensors.")
    return {name: LazyTensor.of(value.shape, value.detach) for name, value in state.items()}


def weight_files(file: Path) -> list[Path]:
    """The file itself, or the shards that an index lists."""
    if file.suffix != ".json":
        return [file]
    return [file.parent / shard for shard in sorted(set(read_json(file)["weight_map"].values()))]


def open_model_weights(
    key: str, location: str, names: Sequence[str] = ("model.safetensors", "pytorch_model.bin")
) -> dict[str, LazyTensor]:
    """A weight file, or the first of `names`, whole or in shards, in a folder or a Hub model."""
    if Path(location).is_file():
        return _open_all(Path(location))
    for name in names:
        folder = fetch(key, location, name.replace(".", "*."), f"{name}.index.json")
        for file in (folder / name, folder / f"{name}.index.json"):
            if file.is_file():
                return _open_all(file)
    raise UserError(f"{key}: {location} has no {' or '.join(names)}.")


def _open_all(file: Path) -> dict[str, LazyTensor]:
    return {k: v for shard in weight_files(file) for k, v in open_weight_file(shard).items()}


def renamed(weights: Mapping[str, T], replacements: Mapping[str, str]) -> dict[str, T]:
    """Applies each regular expression's replacement to each name, in order."""
    result = {}
    for name, tensor in weights.items():
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


def stored_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Tied ones once."""
    return dict(model.named_parameters())


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """A model's parameters, tied ones once, and the buffers that belong in a checkpoint."""
    persistent = model.state_dict(keep_vars=True)
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return {**stored_parameters(model), **buffers}
