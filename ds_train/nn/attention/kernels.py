"""Which kernels a run's attention uses. The loader writes that into each pack's patterns."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch

from ds_train.errors import UserError
from ds_train.nn.attention.patterns import Segments, Visibility
from ds_train.nn.execution.transfer import map_leaves
from ds_train.recipe.train_schema import Attention


@dataclass(frozen=True)
class Kernels:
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
