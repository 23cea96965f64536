"""Tensors on disk, of which a rank reads only the range that it keeps."""

import itertools
import math
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ds_train.checkpoint.pretrained import (
    NeedsDownload,
    fetch,
    find_files,
    may_download_weights,
    read_json,
)
from ds_train.errors import UserError, first_line
from ds_train.recipe.names import split_revision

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


def weight_files(key: str, location: str, name: str) -> list[str]:
    """The file `name` of a folder or a Hub model, or else the shards that its index lists."""
    found = find_files(key, location, name, f"{name}.index.json")
    if not found or found[0] == name:
        return found[:1]
    return _listed_shards(key, location, found[0])


def open_weight_files(key: str, location: str, files: Sequence[str]) -> list[dict[str, LazyTensor]]:
    if may_download_weights() or Path(location).exists():
        folder = fetch(key, location, *files)
        return [open_weight_file(folder / file) for file in files]
    return [_open_header(key, location, file) for file in files]


def open_model_weights(
    key: str, location: str, names: Sequence[str] = ("model.safetensors", "pytorch_model.bin")
) -> dict[str, LazyTensor]:
    """A weight file, or the first of `names`, whole or in shards, in a folder or a Hub model."""
    if (path := Path(location)).is_file():
        files = _listed_shards(key, location, path.name) if path.suffix == ".json" else [path.name]
    else:
        files = next(filter(None, (weight_files(key, location, name) for name in names)), [])
    if not files:
        raise UserError(f"{key}: {location} has no {' or '.join(names)}.")
    return {k: v for shard in open_weight_files(key, location, files) for k, v in shard.items()}


def _listed_shards(key: str, location: str, index: str) -> list[str]:
    places = read_json(fetch(key, location, index) / index).get("weight_map")
    if not isinstance(places, dict):
        raise UserError(f"{key}: the {index} of {location} has no weight_map.")
    return sorted({str(PurePosixPath(index).parent / shard) for shard in places.values()})


def _open_header(key: str, location: str, file: str) -> dict[str, LazyTensor]:
    """A file on the Hub. Unless the cache holds it, its tensors are on the meta device."""
    from huggingface_hub import HfApi, try_to_load_from_cache

    name, options = split_revision(location)
    revision = options.get("revision")
    if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
        return open_weight_file(Path(cached))
    if not file.endswith(".safetensors"):
        raise NeedsDownload(f"{key}: the {file} of {location} has no header to read.")
    try:
        tensors = HfApi().parse_safetensors_file_metadata(name, file, revision=revision).tensors
    except Exception as error:  # the Hub's errors share no base class
        raise NeedsDownload(
            f"{key}: cannot read the header of {file} in {location}: {first_line(error)} "
            "Try again, or download the model and name its folder."
        ) from None
    return {
        name: LazyTensor.of(each.shape, partial(torch.empty, each.shape, device="meta"))
        for name, each in tensors.items()
    }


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
