"""The frozen encoders' outputs, kept in the host's memory under what they were made from.

A key follows from the content, so an entry is never stale. On a CPU the encoders take each input
alone, so that a hit and a miss give the same bits.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


def digest(pixels: np.ndarray) -> Hashable:
    return pixels.shape, hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()


class EncoderCache:
    """A full one keeps what it has. Epochs go round, so evicting would lose each entry unused."""

    def __init__(self, max_bytes: float = 0) -> None:
        self._room = max_bytes
        self._outputs: dict[Hashable, Tensor] = {}

    def outputs(
        self,
        keys: Sequence[Hashable],
        encode: Callable[[list[int]], Iterable[Tensor]],
        device: torch.device,
    ) -> list[Tensor]:
        """`encode` gets the places of the keys that are not known, and gives an output for each."""
        missing = [place for place, key in enumerate(keys) if key not in self._outputs]
        new = dict(zip(missing, encode(missing), strict=True)) if missing else {}
        for place, output in new.items():
            self._keep(keys[place], output)
        return [
            new[place] if place in new else self._outputs[key].to(device, non_blocking=True)
            for place, key in enumerate(keys)
        ]

    def _keep(self, key: Hashable, output: Tensor) -> None:
        # A pinned copy is made and read without the host waiting, and takes a power of two bytes.
        size = 1 << (output.nbytes - 1).bit_length() if output.is_cuda else output.nbytes
        if size < self._room and key not in self._outputs:
            kept = torch.empty_like(output, device="cpu", pin_memory=output.is_cuda)
            self._outputs[key] = kept.copy_(output, non_blocking=True)
            self._room -= size


def picked(images: Tensor, places: list[int]) -> Tensor:
    """Indexing by a list would copy it to the device, and wait for that."""
    return images if len(places) == len(images) else torch.stack([images[n] for n in places])
