"""Joins the files of a MODUS training checkpoint, in which each FSDP rank saved its own slices."""

import re
from collections.abc import Sequence

import torch

from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError


def check_complete(key: str, location: str, files: Sequence[str]) -> None:
    totals = {int(total) for file in files for total in re.findall(r"-of-([0-9]+)\.", file)}
    if totals != {len(files)}:
        raise UserError(
            f"{key}: {location} has {len(files)} files such as {files[0]}, which are not one "
            "complete set. Copy every rank's file, and no others."
        )


def joined(files: Sequence[Weights]) -> dict[str, LazyTensor]:
    """`files` are in rank order. A tensor that only one of them has is whole."""
    names = dict.fromkeys(name for file in files for name in file)
    return {name: _join([file[name] for file in files if name in file]) for name in names}


def _join(parts: Sequence[LazyTensor]) -> LazyTensor:
    first = parts[0]
    # A rank gets no rows of a tensor that has fewer rows than there are ranks.
    filled = [part for part in parts if all(part.shape)] or [first]
    if len(filled) == 1 or _is_replicated(parts):
        return filled[0]
    if all(part.shape[1:] == first.shape[1:] for part in filled):
        return LazyTensor.stack_rows(filled)
    shape = (first.shape[0], sum(part.shape[1] for part in filled), *first.shape[2:])
    return LazyTensor.of(shape, lambda: torch.cat([part.read() for part in filled], dim=1))


def _is_replicated(parts: Sequence[LazyTensor]) -> bool:
    """FSDP slices every parameter, so equal parts of a constant, such as a new norm, are slices."""
    if len({part.shape for part in parts}) > 1:
        return False
    first, *others = (part.chunks[0].load() for part in parts)
    if not first.ndim:
        return True
    if first.is_meta or not all(torch.equal(first, other) for other in others):
        return False
    return bool(first.min() < first.max())
