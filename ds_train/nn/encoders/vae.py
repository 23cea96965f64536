"""What turns images into the tensors that a flow model works on, and back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor

from ds_train.checkpoint.pretrained import (
    fetch_file,
    fingerprint,
    from_pretrained,
    identity,
    loading,
)
from ds_train.checkpoint.weights import open_weight_file
from ds_train.errors import UserError
from ds_train.nn.encoders.flux_autoencoder import load_flux_autoencoder
from ds_train.recipe.family_schema import VaeSection

_KEY = "encoders.vae.path"
# Sixteen images of 1024 px at once would make activations of 2**31 elements each.
MAX_PIXELS_AT_ONCE = 4 * 1024**2


def to_images(pixels: Tensor) -> list[Image.Image]:
    """From [images, 3, height, width] in [-1, 1]."""
    values = ((pixels.nan_to_num() + 1) * 127.5).round().clamp(0, 255).byte()
    return list(map(Image.fromarray, values.permute(0, 2, 3, 1).cpu().numpy()))


def vae_fingerprint(settings: VaeSection | None) -> str:
    if settings is None:
        return "none"
    if settings.path.endswith(".safetensors"):
        return fingerprint(settings.path)
    return fingerprint(str(Path(settings.path, vae_subfolder(settings))))


def vae_identity(settings: VaeSection | None) -> str:
    if settings is None:
        return "no VAE"
    is_file = settings.path.endswith(".safetensors")
    with loading(_KEY, settings.path):
        return identity(settings.path, "" if is_file else vae_subfolder(settings))


def vae_subfolder(settings: VaeSection) -> str:
    """A whole model's folder may have a config.json of its own, beside that of its VAE."""
    path = Path(settings.path)
    is_itself = (path / "config.json").is_file() and not (path / settings.subfolder).is_dir()
    return "" if is_itself else settings.subfolder


class ImageCodec(Protocol):
    def encode(self, pixels: Tensor, noise: Tensor | None = None) -> Tensor:
        """[images, 3, height, width] in [-1, 1] -> fp32 latents.

        They are the posterior's mode, or with `noise` of their own shape a draw from it.
        """

    def decode(self, latents: Tensor) -> Tensor: ...


class Pixels:
    def encode(self, pixels: Tensor, noise: Tensor | None = None) -> Tensor:
        return pixels

    def decode(self, latents: Tensor) -> Tensor:
        return latents


@dataclass(frozen=True)
class Vae:
    """A frozen diffusers `AutoencoderKL`, with latents scaled and shifted as its config says."""

    model: Any

    @classmethod
    def load(cls, settings: VaeSection, device: torch.device, dtype: torch.dtype) -> "Vae":
        from diffusers import AutoencoderKL

        path = settings.path
        if path.endswith(".safetensors"):
            with loading(_KEY, path):
                model = load_flux_autoencoder(open_weight_file(fetch_file(_KEY, path)), dtype)
        else:
            folder = vae_subfolder(settings) or None
            model = from_pretrained(AutoencoderKL, _KEY, path, subfolder=folder, torch_dtype=dtype)
        return cls(model.requires_grad_(False).eval().to(device)).fitting(settings)

    def fitting(self, settings: VaeSection) -> "Vae":
        if (self.channels, self.stride) != (settings.channels, settings.stride):
            raise UserError(
                f"encoders.vae: {settings.path} is not of the size that the recipe states. Set "
                f"encoders.vae.channels={self.channels} and encoders.vae.stride={self.stride}."
            )
        return self

    @property
    def channels(self) -> int:
        return self.model.config.latent_channels

    @property
    def stride(self) -> int:
        return 2 ** (len(self.model.config.block_out_channels) - 1)

    def encode(self, pixels: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.draw(self.posterior(pixels), noise)

    def posterior(self, pixels: Tensor) -> Tensor:
        """[images, (mean, deviation), channels, rows, columns], not yet scaled."""
        parts = self._split(pixels, pixels.shape[2] * pixels.shape[3])
        posteriors = [self.model.encode(part).latent_dist for part in parts]
        return torch.cat([torch.stack([each.mean, each.std], dim=1) for each in posteriors])

    def draw(self, posterior: Tensor, noise: Tensor | None) -> Tensor:
        config, (mean, deviation) = self.model.config, posterior.float().unbind(1)
        latents = mean if noise is None else mean + deviation * noise
        return (latents - (config.shift_factor or 0.0)) * config.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        config = self.model.config
        latents = latents / config.scaling_factor + (config.shift_factor or 0.0)
        parts = self._split(latents, latents.shape[2] * latents.shape[3] * self.stride**2)
        return torch.cat([self.model.decode(part).sample for part in parts]).float()

    def _split(self, images: Tensor, pixels_each: int) -> tuple[Tensor, ...]:
        # A CPU gains nothing from a batch, whose other images would change an image's last bits.
        count = 1 if images.is_cpu else max(MAX_PIXELS_AT_ONCE // pixels_each, 1)
        return images.to(self.model.dtype).split(count)
