"""Picking and reordering the rows of a pack."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    # Unlike indexing, an embedding lookup sums the gradients of repeated rows in fp32 on CUDA.
    return F.embedding(rows, table)


class Permutation(NamedTuple):
    """Its gradient is a gather too, where that of indexing would be a sum into zeros."""

    order: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, order: np.ndarray) -> "Permutation":
        return cls(torch.from_numpy(order), torch.from_numpy(order.argsort()))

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
