"""A Triton kernel that dequantizes NF4 in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCKS_AT_ONCE = 32


@triton.jit
def _kernel(codes, scales, levels, out, blocks, BLOCK: tl.constexpr, TILE: tl.constexpr) -> None:
    block = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    place, is_inside = tl.arange(0, BLOCK)[None, :], block < blocks
    pairs = tl.load(codes + block * (BLOCK // 2) + place // 2, is_inside, 0).to(tl.int32)
    level = tl.load(levels + tl.where(place % 2 == 0, pairs >> 4, pairs & 15))
    values = level * tl.load(scales + block, is_inside, 0.0)
    tl.store(out + block * BLOCK + place, values.to(out.dtype.element_ty), is_inside)


def expand(codes: Tensor, scales: Tensor, levels: Tensor, out: Tensor) -> None:
    """[blocks, block / 2], [blocks, 1] and [16], into [blocks, block]. All are contiguous."""
    grid = (triton.cdiv(len(out), _BLOCKS_AT_ONCE),)
    _kernel[grid](codes, scales, levels, out, len(out), out.shape[1], _BLOCKS_AT_ONCE)
