"""What turns pictures into the tensors that a flow model works on, and back."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

# Sixteen pictures of 1024 px at once would make activations of 2**31 elements each.
MAX_PIXELS_AT_ONCE = 4 * 1024**2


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
        parts = self._split(pixels, pixels.shape[2] * pixels.shape[3])
        mode = torch.cat([self.model.encode(part).latent_dist.mode() for part in parts])
        return (mode.float() - (config.shift_factor or 0.0)) * config.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        config = self.model.config
        latents = latents / config.scaling_factor + (config.shift_factor or 0.0)
        parts = self._split(latents, latents.shape[2] * latents.shape[3] * self.stride**2)
        return torch.cat([self.model.decode(part).sample for part in parts]).float()

    def _split(self, images: Tensor, pixels_each: int) -> tuple[Tensor, ...]:
        return images.to(self.model.dtype).split(max(MAX_PIXELS_AT_ONCE // pixels_each, 1))
