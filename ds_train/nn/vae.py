"""What turns pictures into the tensors that a flow model works on, and back."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


class ImageCodec(Protocol):
    def encode(self, pixels: Tensor) -> Tensor:
        """[images, 3, height, width] in [-1, 1] -> fp32 latents."""

    def decode(self, latents: Tensor) -> Tensor: ...


class Pixels:
    def encode(self, pixels: Tensor) -> Tensor:
        return pixels

    def decode(self, latents: Tensor) -> Tensor:
        return latents


@dataclass(frozen=True)
class Vae:
    """A frozen diffusers `AutoencoderKL`, with latents scaled and shifted as its config says."""

    model: Any

    @classmethod
    def load(cls, path: str, subfolder: str, device: torch.device, dtype: torch.dtype) -> "Vae":
        from diffusers import AutoencoderKL

        model = AutoencoderKL.from_pretrained(path, subfolder=subfolder or None, torch_dtype=dtype)
        return cls(model.requires_grad_(False).eval().to(device))

    @property
    def channels(self) -> int:
        return self.model.config.latent_channels

    @property
    def stride(self) -> int:
        return 2 ** (len(self.model.config.block_out_channels) - 1)

    def encode(self, pixels: Tensor) -> Tensor:
        config = self.model.config
        mode = self.model.encode(pixels.to(self.model.dtype)).latent_dist.mode()
        return (mode.float() - (config.shift_factor or 0.0)) * config.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        config = self.model.config
        latents = latents / config.scaling_factor + (config.shift_factor or 0.0)
        return self.model.decode(latents.to(self.model.dtype)).sample.float()
