"""How an image is cut into tiles, and written into a prompt: nanoVLM's way and SmolVLM's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image

from ds_train.data.records.buckets import Size
from ds_train.data.records.messages import IMAGE
from ds_train.data.records.reduced import Resizable
from ds_train.data.records.tokenizers import Tokenizer
from ds_train.errors import UserError
from ds_train.families.nanovlm.architecture import GLOBAL_VIEW, PLACEHOLDER, Architecture
from ds_train.families.nanovlm.recipe import ImagesSection

Grid = tuple[int, int]  # columns and rows of tiles


@dataclass(frozen=True)
class Tiling(ABC):
    placeholder: ClassVar[str]
    max_grid: ClassVar[int]
    """The most tiles along a side that its tokens can name."""

    tile_size: int
    max_side: int
    enlarge: bool
    has_global_view: bool = True

    @abstractmethod
    def grid(self, size: Size) -> Grid: ...

    @abstractmethod
    def tiles(self, image: Resizable) -> list[np.ndarray]:
        """Each [tile size, tile size, 3], in the order of their placeholders."""

    @abstractmethod
    def image_texts(self, grids: Sequence[Grid]) -> list[str]:
        """What stands for each of a sample's images, with one placeholder for each tile."""

    def num_tiles(self, grid: Grid) -> int:
        count = grid[0] * grid[1]
        return count + (count > 1 and self.has_global_view)

    def _long_side(self, size: Size) -> int:
        whole_tiles = math.ceil(max(size) / self.tile_size) * self.tile_size
        return self.max_side if self.enlarge else min(self.max_side, whole_tiles)

    def _stretched(self, image: Resizable, grid: Grid, how: Image.Resampling) -> Image.Image:
        return image.resize((grid[0] * self.tile_size, grid[1] * self.tile_size), how)

    def _cut(self, stretched: Image.Image) -> list[np.ndarray]:
        pixels, side = np.asarray(stretched), self.tile_size
        return [
            pixels[top : top + side, left : left + side]
            for top in range(0, stretched.height, side)
            for left in range(0, stretched.width, side)
        ]

    def _named_tiles(self, grid: Grid, row: int) -> list[str]:
        return [f"<row_{row + 1}_col_{n + 1}>{self.placeholder}" for n in range(grid[0])]


class NanoVlmTiling(Tiling):
    placeholder, max_grid = PLACEHOLDER, 8

    def grid(self, size: Size) -> Grid:
        across = self._long_side(size) // self.tile_size
        columns, rows = (math.ceil(side * across / max(size)) for side in size)
        return columns, rows

    def tiles(self, image: Resizable) -> list[np.ndarray]:
        stretched = self._stretched(image, self.grid(image.size), Image.Resampling.BICUBIC)
        tiles = self._cut(stretched)
        if len(tiles) > 1 and self.has_global_view:
            tiles[:0] = self._cut(self._stretched(stretched, (1, 1), Image.Resampling.BILINEAR))
        return tiles

    def image_texts(self, grids: Sequence[Grid]) -> list[str]:
        texts = []
        for number, grid in enumerate(grids):
            parts = [f"<image: {number}>"] if len(grids) > 1 else []
            if self.has_global_view:
                parts.append(GLOBAL_VIEW + self.placeholder)
            if grid != (1, 1) or not self.has_global_view:
                parts += [tile for row in range(grid[1]) for tile in self._named_tiles(grid, row)]
            texts.append("".join(parts))
        return texts


class SmolVlmTiling(Tiling):
    placeholder, max_grid = IMAGE, 6
    _EDGE = "<fake_token_around_image>"

    def grid(self, size: Size) -> Grid:
        columns, rows = (math.ceil(side / self.tile_size) for side in self._fitted(size))
        return columns, rows

    def tiles(self, image: Resizable) -> list[np.ndarray]:
        # Two steps blur more than one would, but they are what the model was trained on.
        how = Image.Resampling.LANCZOS
        fitted = image.resize(self._fitted(image.size), how)
        stretched = self._stretched(fitted, self.grid(image.size), how)
        tiles = self._cut(stretched)
        return (
            tiles + self._cut(self._stretched(stretched, (1, 1), how)) if len(tiles) > 1 else tiles
        )

    def image_texts(self, grids: Sequence[Grid]) -> list[str]:
        whole = f"{self._EDGE}<global-img>{self.placeholder}{self._EDGE}"
        return [whole if grid == (1, 1) else f"{self._rows(grid)}\n{whole}" for grid in grids]

    def _rows(self, grid: Grid) -> str:
        rows = (self._named_tiles(grid, row) for row in range(grid[1]))
        return "".join("".join(self._EDGE + tile for tile in row) + "\n" for row in rows)

    def _fitted(self, size: Size) -> Size:
        """The short side is rounded down, then up to an even number, as the processor does it."""
        (width, height), long = size, self._long_side(size)
        short = int(long / (width / height)) if width >= height else int(long * (width / height))
        short = min(max(short + short % 2, 1), long)
        return (long, short) if width >= height else (short, long)


def tiling_of(architecture: Architecture, images: ImagesSection, tokenizer: Tokenizer) -> Tiling:
    is_smolvlm, tile = architecture.format == "smolvlm", architecture.tile_size
    tiling = (SmolVlmTiling if is_smolvlm else NanoVlmTiling)(
        tile,
        images.max_side or architecture.max_side,
        architecture.enlarge if images.enlarge is None else images.enlarge,
        has_global_view=is_smolvlm or GLOBAL_VIEW in tokenizer.get_added_vocab(),
    )
    if tiling.max_side % tile or tiling.max_side > tiling.max_grid * tile:
        raise UserError(
            f"images.max_side is {tiling.max_side}, but must be 1 to {tiling.max_grid} times "
            f"the model's tile of {tile} pixels."
        )
    return tiling
