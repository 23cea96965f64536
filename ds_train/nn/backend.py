"""Which kernels attention runs on. It is chosen once, before the loader's processes are forked."""

from dataclasses import dataclass

import torch

from ds_train.errors import UserError
from ds_train.recipe.schema import TrainSection


@dataclass
class Kernels:
    plain: str = "sdpa"
    """For sequences that see all of themselves, or are causal."""
    masked: str = "sdpa"
    """For any other pattern."""


kernels = Kernels()


def choose_kernels(train: TrainSection, device: torch.device, dtype: torch.dtype) -> None:
    is_cuda, is_half = device.type == "cuda", dtype in (torch.bfloat16, torch.float16)
    has_flash = is_cuda and is_half and torch.cuda.get_device_capability(device) >= (8, 0)
    if train.attention == "flash" and not has_flash:
        raise UserError("train.attention: flash needs bf16 or fp16, on an Ampere GPU or a newer.")
    if train.attention == "flex" and not is_cuda:
        raise UserError("train.attention: flex has no backward pass on a CPU. Set it to auto.")
    if train.attention == "auto":
        kernels.masked = "flex" if is_cuda and train.compile else "sdpa"
        kernels.plain = "flash" if has_flash else kernels.masked
    else:
        kernels.plain = train.attention
        kernels.masked = "flex" if train.attention == "flex" else "sdpa"
