"""Attention over sequences packed end to end, and the kernels that it runs on."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.errors import UserError
from ds_train.nn.attention.flex import block_sparse_attention
from ds_train.nn.attention.patterns import Segments, Visibility
from ds_train.nn.attention.sdpa import sdpa_attention, with_heads
from ds_train.nn.execution.transfer import map_leaves
from ds_train.recipe.train_schema import Attention


@dataclass(frozen=True)
class Kernels:
    """A run's choice. The loader writes it into each pack's patterns."""

    plain: Literal["sdpa", "flash", "flex"] = "sdpa"
    """For sequences that see all of themselves, or are causal."""
    masked: Literal["sdpa", "flex"] = "sdpa"
    """For any other pattern."""

    @classmethod
    def choose(
        cls, attention: Attention, device: torch.device, dtype: torch.dtype, allows_flex: bool
    ) -> Self:
        if attention != "auto":
            return cls(attention, "flex" if attention == "flex" else "sdpa")
        masked: Literal["sdpa", "flex"] = (
            "flex" if device.type == "cuda" and allows_flex else "sdpa"
        )
        return cls("flash" if _has_flash(device, dtype) else masked, masked)

    def applied_to(self, batch: Any) -> Any:
        """A pattern that has not passed through here runs on SDPA."""
        return batch if self == SDPA else map_leaves(Segments | Visibility, self._prepared, batch)

    def _prepared(self, pattern: Segments | Visibility) -> Segments | Visibility:
        if isinstance(pattern, Visibility):
            return pattern.with_blocks() if self.masked == "flex" else pattern
        if self.plain == "flex":
            return pattern.with_blocks()
        return pattern._replace(uses_flash=self.plain == "flash")


SDPA = Kernels()


def check_attention(attention: Attention, device: torch.device | None, dtype: torch.dtype) -> None:
    """With None, the device is a recent GPU that is not at hand."""
    if attention == "flash" and not _has_flash(device, dtype):
        raise UserError("train.attention: flash needs bf16 or fp16, on an Ampere GPU or a newer.")
    if attention == "flex" and device and device.type != "cuda":
        raise UserError("train.attention: flex has no backward pass on a CPU. Set it to auto.")


def _has_flash(device: torch.device | None, dtype: torch.dtype) -> bool:
    if dtype not in (torch.bfloat16, torch.float16):
        return False
    return not device or (
        device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    )


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, pattern: Segments | Visibility
) -> Tensor:
    """[tokens, heads, dim] for the query and the result; keys and values may have fewer heads."""
    if len(pattern.boundaries) == 1:
        # An empty pack still passes gradients to all three projections: under ZeRO, a parameter
        # that gets none on one rank leaves the other ranks waiting.
        return query + key.sum() + value.sum()
    if pattern.blocks is not None:
        output = block_sparse_attention(query, key, value, pattern.blocks)
        if output is not None:
            return output
    if isinstance(pattern, Segments) and pattern.uses_flash:
        return flash_attention(query, key, value, pattern)
    return sdpa_attention(query, key, value, pattern)


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    heads, dim = query.shape[1:]
    # varlen_attn shares key heads only in newer releases of torch.
    key, value = (with_heads(x, heads) for x in (key, value))
    if padding := -dim % 8:  # the kernels take multiples of 8, and scale by the padded size
        query = query * ((dim + padding) / dim) ** 0.5
        query, key, value = (F.pad(x, (0, padding)) for x in (query, key, value))
    boundaries, longest = segments.boundaries, segments.longest
    window = (-1, 0 if segments.causal else -1)
    # Under a compiler, the kernel's output is assumed to have the strides of its query.
    query, key, value = (x.contiguous() for x in (query, key, value))
    output = varlen_attn(
        query, key, value, boundaries, boundaries, longest, longest, window_size=window
    )
    assert isinstance(output, Tensor)
    return output[..., :dim]
