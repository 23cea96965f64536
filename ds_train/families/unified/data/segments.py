"""A sample is a list of segments. Here is what each takes of positions, and what it sees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

Mode = Literal["causal", "full", "noise"]
"""A token sees the segments before it, but none of noise; and of its own, all unless causal."""
Grid = tuple[int, int]  # rows and columns of tokens


def _empty(dtype: type = np.int64) -> np.ndarray:
    return np.empty(0, dtype)


@dataclass(frozen=True)
class Text:
    ids: np.ndarray
    mode: Mode
    loss_at: np.ndarray = field(default_factory=_empty)
    """The places in `ids` that are scored, each against its label and with its weight."""
    labels: np.ndarray = field(default_factory=_empty)
    weights: np.ndarray = field(default_factory=_empty)


@dataclass(frozen=True)
class VitImage:
    """An image as the ViT's patches, between two markers."""

    ids: np.ndarray
    pixels: np.ndarray  # [height, width, 3], uint8
    mode: Mode = "full"


@dataclass(frozen=True, eq=False)
class VaeImage:
    """An image for the VAE. The segments that show it share one encoding."""

    pixels: np.ndarray  # [height, width, 3], uint8
    posterior_noise: np.ndarray | None  # [channels, latent rows, latent columns]
    posterior: Tensor | None = None
    """From a cache."""
    other_pixels: Callable[[], np.ndarray] | None = None
    """Under the other value of `data.reduced_decoding`, with which a cache may have been made."""


@dataclass(frozen=True)
class Latents:
    """An image as latents between two markers: a noised target, or a clean condition."""

    ids: np.ndarray
    grid: Grid
    canvas: VaeImage | None
    """None while it is being generated."""
    mode: Mode = "full"
    t: float = 1.0
    """From noise at 0 to clean at 1."""
    noise: np.ndarray | None = None  # [tokens, features]
    class_noise: np.ndarray | None = None  # [teacher's width]
    mask: np.ndarray | None = None  # [latent rows, latent columns], which weighs the loss


@dataclass(frozen=True)
class Gap:
    """Where an image was dropped. It keeps its position."""


Segment = Text | VitImage | Latents | Gap


class Extent(NamedTuple):
    """Of a segment, with its markers."""

    length: int
    mode: Mode
    is_text: bool

    @property
    def advance(self) -> int:
        """An image's tokens share one position. What nothing else sees leaves its own free."""
        return 0 if self.mode == "noise" else self.length if self.is_text else 1


class Arrangement(NamedTuple):
    """A sample's tokens as attention takes them: those of noise last, so that each token sees one
    run from the start, and one in its own segment."""

    order: np.ndarray
    """[tokens]: each one's place in the sample as it reads."""
    positions: np.ndarray  # [tokens]
    spans: np.ndarray  # [tokens, 4], as `Visibility` takes them


def arrange(
    extents: Sequence[Extent], first_position: int = 0, merged: bool = False
) -> Arrangement:
    total = sum(extent.length for extent in extents)
    order, positions = np.empty((2, total), np.int64)
    spans, counting = np.zeros((total, 4), np.int64), np.arange(total + 1)
    place, position, next_shared = 0, first_position, 0
    next_noise = sum(extent.length for extent in extents if extent.mode != "noise")
    for extent in extents:
        length, mode, is_text = extent
        start = next_noise if mode == "noise" else next_shared
        own = slice(start, start + length)
        order[own] = counting[place : place + length]
        positions[own] = position + counting[:length] if is_text else position
        if mode == "noise":
            spans[own] = 0, next_shared, own.start, own.stop
            next_noise = own.stop
        else:
            spans[own, 1] = counting[own] + 1 if mode == "causal" else own.stop
            next_shared = own.stop
        place, position = place + length, position + extent.advance
    if merged:
        spans[:] = 0, total, 0, 0
    return Arrangement(order, positions, spans)
