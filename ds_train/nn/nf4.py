"""QLoRA's 4-bit NormalFloat (Dettmers et al., 2023), with the codes and scales of bitsandbytes.

That library is no dependency, because diffusers imports it wherever it is installed, and on recent
server CPUs its import asks the Hub for a kernel to run.
"""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ds_train.errors import first_line

BLOCK = 32  # QLoRA's 64 saves half a bit, but cost SmolLM2 6.1% in loss where this costs 4.5%
# Quantiles of the normal distribution, scaled to [-1, 1], with an exact zero.
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_BLOCKS_AT_ONCE = {"cuda": 2**18, "cpu": 2**12}  # on a CPU, so many stay in its cache
Expand = Callable[[Tensor, Tensor, Tensor, Tensor], None]
logger = logging.getLogger(__name__)


def encode(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """[blocks, 32] in fp32 -> [blocks, 16] bytes, the earlier code in the high half, and scales."""
    scales, levels = blocks.abs().amax(dim=1, keepdim=True), _levels(blocks.device)
    scaled = blocks * (1 / scales.clamp(min=torch.finfo(torch.float32).tiny))
    nearest = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True)
    return (nearest[:, ::2] * 16 + nearest[:, 1::2]).to(torch.uint8), scales


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    out = codes.new_empty(len(codes), BLOCK, dtype=dtype)
    expand = _with_triton(codes.device) if codes.is_cuda else _expand
    expand(codes, scales, _levels(codes.device), out)
    return out


def _expand(codes: Tensor, scales: Tensor, levels: Tensor, out: Tensor) -> None:
    pairs = torch.cartesian_prod(levels, levels).view(torch.int64).flatten()  # by byte
    size = _BLOCKS_AT_ONCE["cuda" if codes.is_cuda else "cpu"]
    for own, scale, place in zip(*(each.split(size) for each in (codes, scales, out)), strict=True):
        values = pairs.index_select(0, own.flatten().int()).view(torch.float32)
        torch.mul(values.view(-1, BLOCK), scale, out=place)


@cache
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(_LEVELS, dtype=torch.float32, device=device)


@cache
def _with_triton(device: torch.device) -> Expand:
    """If it builds here, which takes a C compiler, and computes a known case."""
    try:
        from ds_train.nn import nf4_kernel

        blocks = torch.arange(40.0 * BLOCK, device=device).sin().view(-1, BLOCK)
        found, expected = torch.empty_like(blocks), torch.empty_like(blocks)
        nf4_kernel.expand(*encode(blocks), _levels(device), found)
        _expand(*encode(blocks), _levels(device), expected)
        torch.testing.assert_close(found, expected)
    except Exception as error:  # Triton's errors share no base class
        logger.warning(f"Triton failed, so NF4 weights take longer to use: {first_line(error)}")
        return _expand
    return nf4_kernel.expand
