"""Triton kernels for a matmul in which each group of rows has a weight of its own.

The groups' ends stay on the device. All sums are in fp32.
"""

import triton
import triton.language as tl
from torch import Tensor

# An expert has about a hundred rows. These tiles fit the shared memory of any GPU since Ampere.
_ROWS, _COLUMNS, _DEPTH = 64, 128, 64


@triton.jit
def _rows_kernel(
    x,
    weight,
    ends,
    out,
    groups,
    group_stride,
    column_stride,
    depth_stride,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    # No tile holds rows of two groups, so a program first finds the group of its tile.
    tile, each = tl.program_id(0), tl.arange(0, GROUPS)
    stops = tl.load(ends + each, mask=each < groups, other=0)
    starts = tl.load(ends + each - 1, mask=(each > 0) & (each < groups), other=0)
    tiles = (stops - starts + TILE_ROWS - 1) // TILE_ROWS
    first_tiles = tl.cumsum(tiles, 0) - tiles
    is_own = (first_tiles <= tile) & (tile < first_tiles + tiles)
    stop = tl.sum(tl.where(is_own, stops, 0), 0)
    if stop > 0:
        group = tl.sum(tl.where(is_own, each, 0), 0).to(tl.int64)
        first = tl.sum(tl.where(is_own, starts + (tile - first_tiles) * TILE_ROWS, 0), 0)
        rows = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        columns = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
        own = weight + group * group_stride + columns * column_stride
        total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for at in range(0, WIDTH, TILE_DEPTH):
            depth = at + tl.arange(0, TILE_DEPTH)
            across, down = depth[None, :], depth[:, None]
            left = tl.load(x + rows * WIDTH + across, (rows < stop) & (across < WIDTH), 0.0)
            right = tl.load(own + down * depth_stride, (down < WIDTH) & (columns < COLUMNS), 0.0)
            total = tl.dot(left, right, total)
        is_inside = (rows < stop) & (columns < COLUMNS)
        tl.store(out + rows * COLUMNS + columns, total.to(out.dtype.element_ty), is_inside)


@triton.jit
def _weight_kernel(
    of_out,
    x,
    ends,
    of_weight,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    group = tl.program_id(2)
    at, stop = tl.load(ends + group - 1, mask=group > 0, other=0), tl.load(ends + group)
    columns = (tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[:, None]
    depth = (tl.program_id(1) * TILE_DEPTH + tl.arange(0, TILE_DEPTH))[None, :]
    total = tl.zeros((TILE_COLUMNS, TILE_DEPTH), tl.float32)
    while at < stop:
        rows = (at + tl.arange(0, TILE_ROWS)).to(tl.int64)
        across, down = rows[None, :], rows[:, None]
        left = tl.load(
            of_out + across * COLUMNS + columns, (across < stop) & (columns < COLUMNS), 0.0
        )
        right = tl.load(x + down * WIDTH + depth, (down < stop) & (depth < WIDTH), 0.0)
        total = tl.dot(left, right, total)
        at += TILE_ROWS
    own = of_weight + group.to(tl.int64) * COLUMNS * WIDTH + columns * WIDTH + depth
    tl.store(own, total.to(of_weight.dtype.element_ty), (columns < COLUMNS) & (depth < WIDTH))


def linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[rows, width], [groups, columns, width] of any strides, and [groups] -> [rows, columns]."""
    groups, columns, width = weight.shape
    out = x.new_empty(len(x), columns)
    grid = triton.cdiv(len(x), _ROWS) + groups, triton.cdiv(columns, _COLUMNS)
    sizes = width, columns, triton.next_power_of_2(groups), _ROWS, _COLUMNS, _DEPTH
    _rows_kernel[grid](x.contiguous(), weight, ends, out, groups, *weight.stride(), *sizes)
    return out


def weight_gradient(of_out: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """Zero for a group without rows."""
    groups, columns, width = len(ends), of_out.shape[1], x.shape[1]
    of_weight = x.new_empty(groups, columns, width)
    grid = triton.cdiv(columns, _COLUMNS), triton.cdiv(width, _DEPTH), groups
    sizes = width, columns, _ROWS, _COLUMNS, _DEPTH
    _weight_kernel[grid](of_out.contiguous(), x.contiguous(), ends, of_weight, *sizes)
    return of_weight
