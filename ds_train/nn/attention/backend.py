"""Which kernels attention runs on. It is chosen once, before the loader's processes are forked."""

from dataclasses import dataclass

import torch

from ds_train.errors import UserError
from ds_train.recipe.train_schema import Attention


@dataclass
class Kernels:
    plain: str = "sdpa"
    """For sequences that see all of themselves, or are causal."""
    masked: str = "sdpa"
    """For any other pattern."""
    can_compile: bool = True
    """False once the compiler has failed. Flex attention needs it too."""


kernels = Kernels()


def _has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    is_half = dtype in (torch.bfloat16, torch.float16)
    return device.type == "cuda" and is_half and torch.cuda.get_device_capability(device) >= (8, 0)


def check_attention(attention: Attention, device: torch.device, dtype: torch.dtype) -> None:
    if attention == "flash" and not _has_flash(device, dtype):
        raise UserError("train.attention: flash needs bf16 or fp16, on an Ampere GPU or a newer.")
    if attention == "flex" and device.type != "cuda":
        raise UserError("train.attention: flex has no backward pass on a CPU. Set it to auto.")


def choose_kernels(
    attention: Attention, device: torch.device, dtype: torch.dtype, allows_flex: bool = True
) -> None:
    if attention == "auto":
        kernels.masked = "flex" if device.type == "cuda" and allows_flex else "sdpa"
        kernels.plain = "flash" if _has_flash(device, dtype) else kernels.masked
    else:
        kernels.plain = attention
        kernels.masked = "flex" if attention == "flex" else "sdpa"
