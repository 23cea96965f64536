"""From samples' segments to one pack, whose rows lie grouped by expert."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.families.unified.data.segments import (
    Extent,
    Gap,
    Grid,
    Latents,
    Segment,
    Text,
    VaeImage,
    VitImage,
    arrange,
)
from ds_train.families.unified.model.architecture import Architecture
from ds_train.families.unified.model.network import Branches, Stream
from ds_train.families.unified.model.vit import Patches
from ds_train.nn.attention.patterns import Segments, Visibility
from ds_train.nn.decoder import joined
from ds_train.nn.encoders.cache import digest
from ds_train.nn.rows import Permutation, patchify
from ds_train.objectives import flow

_IDS, _PATCH, _LATENT, _CLASS = range(4)  # a pack's kinds of rows, in order


class Bucket(NamedTuple):
    """Images of one size, which the frozen encoders take together and without padding."""

    pixels: Tensor  # [images, height, width, 3], uint8
    posterior_noise: Tensor | None
    grid: Grid
    posteriors: Tensor | None = None
    """From `ds-train cache`."""
    digests: Sequence[Hashable] = ()
    """Of each image, for the encoder cache."""


class LatentImages(NamedTuple):
    """The pack's latent segments, before the VAE has run."""

    buckets: list[Bucket]
    source_rows: Tensor  # [latents]: among the tokens of all buckets
    sources: Tensor  # [images]: among the images of all buckets
    noise: Tensor  # [latents, features]; zero where clean
    class_noise: Tensor  # [images, teacher's width]
    t: Tensor  # [images], in fp64 so that 1 - t loses nothing
    is_target: Tensor  # [images]
    image_of_row: Tensor  # [latents]
    places: Tensor  # [latents]
    sample_of_image: Tensor  # [images]
    mask: Tensor | None = None  # [latents, latents of a patch]


class Batch(NamedTuple):
    stream: Stream
    patches: Patches
    images: LatentImages
    weights: Tensor  # [outputs]
    sample_of_output: Tensor  # [outputs]
    num_samples: int
    sample_lengths: Sequence[int] = ()


@lru_cache(maxsize=4096)
def table_rows(grid: Grid, side: int, interpolate: bool) -> np.ndarray:
    """Each token's row in a position table of `side` x `side`."""
    rows, columns = (np.arange(n) * side // n if interpolate else np.arange(n) for n in grid)
    return (rows[:, None] * side + columns).ravel()


@dataclass(frozen=True)
class Packer:
    architecture: Architecture
    branches: Branches
    merges_segments: bool = False

    def pack(
        self, samples: Sequence[Sequence[Segment]], first_positions: Sequence[int] | None = None
    ) -> Batch:
        owned = [(owner, segment) for owner, sample in enumerate(samples) for segment in sample]
        texts = [(owner, segment) for owner, segment in owned if isinstance(segment, Text)]
        weights = np.concatenate([np.empty(0), *(text.weights for _, text in texts)])
        return Batch(
            self._stream(samples, first_positions or [0] * len(samples)),
            self._patches([segment for _, segment in owned if isinstance(segment, VitImage)]),
            self._images([(n, segment) for n, segment in owned if isinstance(segment, Latents)]),
            torch.from_numpy(weights).float(),
            joined([np.full(len(text.loss_at), owner) for owner, text in texts]),
            len(samples),
            [sum(self.extent(segment).length for segment in sample) for sample in samples],
        )

    def extent(self, segment: Segment) -> Extent:
        if isinstance(segment, Gap):
            return Extent(0, "full", is_text=False)
        length = sum(count for _, count in self._rows(segment))
        return Extent(length, segment.mode, isinstance(segment, Text))

    def _rows(self, segment: Segment) -> list[tuple[int, int]]:
        """The kind and the number of its rows, as they follow each other in the sample."""
        if isinstance(segment, Gap):
            return []
        if isinstance(segment, Text):
            return [(_IDS, len(segment.ids))]
        if isinstance(segment, VitImage):
            return [(_IDS, 1), (_PATCH, math.prod(self._vit_grid(segment))), (_IDS, 1)]
        has_class = bool(self.branches.reg_width)
        return [(_IDS, 1), (_CLASS, has_class), (_LATENT, math.prod(segment.grid)), (_IDS, 1)]

    def _stream(self, samples: Sequence[Sequence[Segment]], starts: Sequence[int]) -> Stream:
        segments = [each for sample in samples for each in sample if not isinstance(each, Gap)]
        runs = np.array([run for each in segments for run in self._rows(each)], np.int64)
        kinds = np.repeat(*runs.reshape(-1, 2).T)  # of each token, as the samples read
        row_of_token = kinds.argsort(kind="stable").argsort()

        orders, positions, spans, first_token = [], [], [], 0
        for sample, start in zip(samples, starts, strict=True):
            merged = self.merges_segments and not any(isinstance(s, Latents) for s in sample)
            arranged = arrange([self.extent(segment) for segment in sample], start, merged)
            orders.append(row_of_token[first_token + arranged.order])
            positions.append(arranged.positions)
            spans.append(arranged.spans)
            first_token += len(arranged.order)

        first_ids = itertools.accumulate((len(segment.ids) for segment in segments), initial=0)
        placed = zip(segments, first_ids, strict=False)
        texts = [(segment, first) for segment, first in placed if isinstance(segment, Text)]
        return Stream(
            joined([segment.ids for segment in segments]),
            joined(positions),
            Permutation.of(joined(orders).numpy()),
            Visibility.of(spans),
            joined([first + text.loss_at for text, first in texts]),
            joined([text.labels for text, _ in texts]),
        )

    def _vit_grid(self, seen: VitImage) -> Grid:
        size = self.architecture.vision.patch_size
        return seen.pixels.shape[0] // size, seen.pixels.shape[1] // size

    def _patches(self, images: Sequence[VitImage]) -> Patches:
        architecture, size = self.architecture, self.architecture.vision.patch_size
        grids = [self._vit_grid(seen) for seen in images]
        patches = [
            seen.pixels.reshape(rows, size, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1)
            for seen, (rows, columns) in zip(images, grids, strict=True)
        ]
        table = architecture.vit_grid, architecture.interpolate_positions
        return Patches(
            torch.from_numpy(np.concatenate([np.empty((0, 3 * size**2), np.uint8), *patches])),
            joined([table_rows(grid, *table) for grid in grids]),
            Segments.of(list(map(len, patches))),
        )

    def _images(self, owned: Sequence[tuple[int, Latents]]) -> LatentImages:
        segments = [segment for _, segment in owned]
        sizes = [math.prod(segment.grid) for segment in segments]
        noise = np.zeros((sum(sizes), self.branches.latent_width), np.float32)
        class_noise = np.zeros((len(segments), self.branches.reg_width), np.float32)
        for number, stop in enumerate(itertools.accumulate(sizes)):
            if (segment := segments[number]).noise is not None:
                noise[stop - sizes[number] : stop] = segment.noise
            if segment.class_noise is not None:
                class_noise[number] = segment.class_noise
        table = self.architecture.latent_grid, self.architecture.interpolate_positions
        return LatentImages(
            *_in_buckets(segments),
            torch.from_numpy(noise),
            torch.from_numpy(class_noise),
            torch.tensor([segment.t for segment in segments], dtype=torch.float64),
            torch.tensor([segment.mode == "noise" for segment in segments], dtype=torch.bool),
            torch.from_numpy(np.arange(len(sizes)).repeat(np.array(sizes, np.int64))),
            joined([table_rows(segment.grid, *table) for segment in segments]),
            torch.tensor([owner for owner, _ in owned], dtype=torch.long),
            flow.packed_masks([self._patched(segment.mask) for segment in segments], sizes),
        )

    def _patched(self, mask: np.ndarray | None) -> Tensor | None:
        if mask is None:
            return None
        return patchify(torch.from_numpy(mask)[None, None], self.architecture.latent_patch)


def _in_buckets(segments: Sequence[Latents]) -> tuple[list[Bucket], Tensor, Tensor]:
    """The buckets, and where in them each segment finds its tokens and its image."""
    by_grid: dict[tuple[Grid, bool], dict[VaeImage, None]] = {}
    for segment in segments:
        if canvas := segment.canvas:
            by_grid.setdefault((segment.grid, canvas.posterior is None), {})[canvas] = None
    buckets, rows, first_row = [], dict[VaeImage, np.ndarray](), 0
    for (grid, _), canvases in by_grid.items():
        noises = [each.posterior_noise for each in canvases if each.posterior_noise is not None]
        pixels = torch.from_numpy(np.stack([canvas.pixels for canvas in canvases]))
        noise = torch.from_numpy(np.stack(noises)) if noises else None
        cached = [each.posterior.float() for each in canvases if each.posterior is not None]
        digests = [] if cached else [digest(canvas.pixels) for canvas in canvases]
        posteriors = torch.stack(cached) if cached else None
        buckets.append(Bucket(pixels, noise, grid, posteriors, digests))
        for canvas in canvases:
            rows[canvas] = first_row + np.arange(math.prod(grid))
            first_row += math.prod(grid)
    numbers = {canvas: number for number, canvas in enumerate(rows)}
    shown = [segment.canvas for segment in segments if segment.canvas]
    sources = torch.tensor([numbers[canvas] for canvas in shown], dtype=torch.long)
    return buckets, joined([rows[canvas] for canvas in shown]), sources
