"""The rows of a pack: gathering, permuting, and cutting images into patches."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Up to so many rows, CUDA's embedding kernel rounds the running sum of a row's gradients to the
# table's type after every 32. The kernel for more rows sums in fp32, as compiled code does.
_MOST_ROUNDED_ROWS = 3072


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Unlike indexing, it sums the gradients of a repeated row in fp32."""
    has_gradient = table.requires_grad and torch.is_grad_enabled()
    if torch.compiler.is_compiling() or table.dtype.itemsize >= 4 or not has_gradient:
        return F.embedding(rows, table)
    if table.is_cpu:  # its kernel rounds after every row
        return F.embedding(rows, table.float()).to(table.dtype)
    if not 0 < len(rows) <= _MOST_ROUNDED_ROWS:
        return F.embedding(rows, table)
    return F.embedding(F.pad(rows, (0, _MOST_ROUNDED_ROWS + 1 - len(rows))), table)[: len(rows)]


class Embedding(nn.Embedding):
    """For ids that repeat often in a pack, as the mask token does."""

    def forward(self, ids: Tensor) -> Tensor:
        return take_rows(self.weight, ids)


class Permutation(NamedTuple):
    """Its gradient is a gather too, where that of indexing would be a sum into zeros."""

    order: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, order: np.ndarray) -> "Permutation":
        return cls(torch.from_numpy(order), torch.from_numpy(order.argsort()))

    @classmethod
    def sorting(cls, keys: Tensor) -> "Permutation":
        order = keys.argsort(stable=True)
        return cls(order, order.argsort())

    def apply(self, rows: Tensor) -> Tensor:
        return _Permuted.apply(rows, self.order, self.inverse)

    def undo(self, rows: Tensor) -> Tensor:
        return _Permuted.apply(rows, self.inverse, self.order)


class _Permuted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0].index_select(0, ctx.inverse), None, None


def patchify(images: Tensor, size: int) -> Tensor:
    """[images, channels, height, width] -> [patches, size * size * channels]; remainders go.

    Patches run row by row, and channels vary fastest.
    """
    patches = images.unfold(2, size, size).unfold(3, size, size)  # [n, c, rows, columns, y, x]
    return patches.permute(0, 2, 3, 4, 5, 1).reshape(-1, size * size * images.shape[1])


def unpatchify(patches: Tensor, size: int, rows: int, columns: int) -> Tensor:
    channels = patches.shape[1] // size**2
    grid = patches.reshape(-1, rows, columns, size, size, channels)
    return grid.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, rows * size, columns * size)
