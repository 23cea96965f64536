"""The size at which an image reaches the VAE or the ViT."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image

from ds_train.data.records.buckets import Size
from ds_train.data.records.reduced import Resizable
from ds_train.errors import UserError
from ds_train.families.unified.data.segments import Grid
from ds_train.families.unified.recipe import Limits


@dataclass(frozen=True)
class Sizer:
    key: str
    limits: Limits
    stride: int
    """Pixels along a token's side."""

    def grid(self, size: Size, num_images: int = 1, may_upscale: bool = True) -> Grid:
        limits = self.limits
        budget = limits.max_pixels / num_images
        if may_upscale:
            return _grid(size, limits.min_side, limits.max_side, budget, self.stride)
        rows, columns = _grid(size, 1, limits.max_side, budget, self.stride)
        return min(rows, size[1] // self.stride or 1), min(columns, size[0] // self.stride or 1)

    def pixels(self, image: Resizable, grid: Grid) -> np.ndarray:
        size = grid[1] * self.stride, grid[0] * self.stride
        return np.asarray(image.resize(size, Image.Resampling.BICUBIC))

    def check(self, table_side: int | None, table_key: str) -> None:
        """`table_side` is None where positions are interpolated, which suits any size."""
        side = self.limits.max_side
        if side < self.stride:
            raise UserError(f"{self.key}.max_side must be at least a token's {self.stride} pixels.")
        if table_side and side // self.stride > table_side:
            raise UserError(
                f"{self.key}.max_side is {side}, but the model has positions for "
                f"{table_side * self.stride} pixels. Lower it, set model.interpolate_positions, "
                f"or for a new model raise {table_key}."
            )


@lru_cache(maxsize=65_536)
def _grid(size: Size, min_side: int, max_side: int, max_pixels: float, stride: int) -> Grid:
    def scaled(sides: tuple[float, ...], factor: float) -> Grid:
        rows, columns = (max(round(side * factor), 1) for side in sides)
        return rows, columns

    scale = max(min(max_side / max(size), 1), min_side / min(size))
    grid = scaled((size[1] / stride, size[0] / stride), scale)
    if (area := math.prod(grid) * stride**2) > max_pixels:
        grid = scaled(grid, math.sqrt(max_pixels / area))
    if max(grid) > (longest := max_side // stride):
        grid = scaled(grid, longest / max(grid))
    return grid
