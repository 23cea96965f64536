"""Restores the frozen weights of a LoRA run, which its checkpoints share through hard links."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ds_train.checkpoint.format import Checkpoint, file_name, oldest_first
from ds_train.checkpoint.integrity import checksum, recorded_checksums
from ds_train.checkpoint.origin import origin_of
from ds_train.checkpoint.tensor_file import Entry, save_file
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError
from ds_train.families import load_family, restore_recipe
from ds_train.files import replacing
from ds_train.trainer.start.weights import (
    initial_files,
    initial_weights,
    open_init_from,
    with_backbones,
)

_HALVES = (torch.bfloat16, torch.float16)
# The type that the weights were rounded to when the run began, and that of the file.
_TYPES = [(each, each) for each in (torch.float32, *_HALVES)]
_TYPES += [(each, torch.float32) for each in _HALVES]


def is_base_file(name: str) -> bool:
    return name.startswith("base-")


def restore_base(checkpoint: Checkpoint, name: str, moved_to: str | None = None) -> str | None:
    """Returns where the file was restored from. Only the same bytes, by their checksum, will do."""
    if (expected := recorded_checksums(checkpoint).get(name)) is None:
        return None
    copies = _files_with_checksum(checkpoint, name, expected)
    file, source = checkpoint.path / name, None
    with suppress(OSError):  # the folder may be read-only, or its disk full
        by_inode = {copy.stat().st_ino: copy for copy in copies if copy.exists()}
        sound = {inode: copy for inode, copy in by_inode.items() if checksum(copy) == expected}
        if sound:  # from another start of the run
            _link(intact := next(iter(sound.values())), file)
            source = str(intact.parent)
        else:
            source = _rebuild(checkpoint, name, expected, moved_to)
        for copy in copies if source else ():
            if copy != file and not (copy.exists() and copy.stat().st_ino in sound):
                _link(file, copy)
    return source


def _files_with_checksum(checkpoint: Checkpoint, name: str, expected: str) -> list[Path]:
    files = []
    for folder in oldest_first(checkpoint.path.parent):
        with suppress(UserError):
            if recorded_checksums(Checkpoint.open(folder)).get(name) == expected:
                files.append(folder / name)
    return files


def _link(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        scratch.hardlink_to(source)


def _rebuild(checkpoint: Checkpoint, name: str, expected: str, moved_to: str | None) -> str | None:
    recipe = restore_recipe(checkpoint.manifest.recipe, str(checkpoint.path))
    origin = origin_of(recipe, checkpoint)
    for location in dict.fromkeys([origin.location, moved_to or origin.location]):
        with suppress(UserError):  # it has gone, or holds another model by now
            start = {"init_from": location, "init_ema": origin.ema}
            recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update=start)})
            family = load_family(recipe, initial_files(recipe))
            given, manifest = open_init_from(family), checkpoint.manifest
            initial = initial_weights(family, given, manifest.shapes, manifest.base)
            weights, _ = with_backbones(initial, {} if given else family.backbones())
            if _write(checkpoint, name, weights, expected):
                return location or "the pretrained backbones"
    return None


class _OtherBytes(Exception):
    pass


def _write(checkpoint: Checkpoint, name: str, weights: Weights, expected: str) -> bool:
    manifest, file = checkpoint.manifest, checkpoint.path / name
    slices = {
        tensor: weights[tensor].flat_part(start, length)
        for tensor in manifest.base
        for rank, start, length in manifest.slices.get(tensor, [])
        if file_name("base", rank) == name
    }
    numel = sum(math.prod(each.shape) for each in slices.values())
    size = file.stat().st_size if file.exists() else 0
    for rounded, stored in sorted(_TYPES, key=lambda pair: abs(pair[1].itemsize * numel - size)):
        entries = {n: Entry(stored, each.shape, _read(each, rounded)) for n, each in slices.items()}
        with suppress(_OtherBytes), replacing(file) as scratch:
            if save_file(entries, scratch) != expected:
                raise _OtherBytes
            return True
    return False


def _read(tensor: LazyTensor, dtype: torch.dtype) -> Iterator[Tensor]:
    yield tensor.read().to(dtype)
