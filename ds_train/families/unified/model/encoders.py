"""The frozen encoders: the VAE, and the DINO teacher of REPA and REG."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.checkpoint.pretrained import from_pretrained, read_config
from ds_train.errors import UserError
from ds_train.families.backbones import config_of
from ds_train.families.unified.data.packing import Bucket, Pictures
from ds_train.families.unified.data.segments import Grid
from ds_train.families.unified.model.network import LatentRows
from ds_train.nn.encoders.encoder_cache import EncoderCache, picked
from ds_train.nn.encoders.vae import ImageCodec, Vae
from ds_train.nn.patches import patchify
from ds_train.objectives import flow

_KEY = "alignment.teacher"
_TEACHERS = ("dinov2", "dinov2_with_registers", "dinov3_vit")
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, as every DINO has


def teacher_width(location: str) -> int:
    values = read_config(_KEY, location)
    if (kind := values.get("model_type")) not in _TEACHERS:
        raise UserError(
            f"{_KEY}: {location} is a model of type {kind!r}. Name a DINOv3 ViT or a DINOv2, such "
            "as facebook/dinov2-small."
        )
    return config_of(values).hidden_size


@dataclass(frozen=True)
class Teacher:
    model: Any

    @classmethod
    def load(cls, location: str, device: torch.device, dtype: torch.dtype) -> "Teacher":
        from transformers import AutoModel

        model = from_pretrained(AutoModel, _KEY, location, dtype=dtype, trust_remote_code=False)
        return cls(model.requires_grad_(False).eval().to(device))

    def encode(self, pixels: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """[pictures, 3, height, width] in [-1, 1] -> each token's and each picture's feature.

        The pixels are resized so that the teacher has one patch for each token.
        """
        size = tuple(side * self.model.config.patch_size for side in grid)
        if pixels.shape[2:] != size:
            pixels = F.interpolate(pixels, size, mode="bicubic", antialias=True).clamp(-1, 1)
        mean, deviation = pixels.new_tensor([_MEAN, _DEVIATION])[:, :, None, None]
        normalised = ((pixels + 1) / 2 - mean) / deviation
        states = self.model(normalised.to(self.model.dtype)).last_hidden_state.float()
        return states[:, -grid[0] * grid[1] :].flatten(0, 1), states[:, 0]


class Clean(NamedTuple):
    """What the frozen encoders make of a pack's latent segments."""

    latents: Tensor  # [latents, features]
    features: Tensor  # [latents, teacher's width]
    classes: Tensor  # [pictures, teacher's width]

    def noised(self, pictures: Pictures) -> LatentRows:
        clarity = 1 - pictures.t[:, None]  # the shared flow's time runs from noise to data
        values = flow.noised(self.latents, pictures.noise, clarity[pictures.picture_of_row])
        classes = pictures.class_noise
        if classes.shape[1]:
            classes = flow.noised(self.classes, classes, clarity)
        return LatentRows(values, classes, pictures.t, pictures.picture_of_row, pictures.places)


def _posteriors(bucket: Bucket, pixels: Tensor, vae: Vae, cache: EncoderCache) -> Tensor:
    if bucket.posteriors is not None:
        return bucket.posteriors

    def encode(places: list[int]) -> Tensor:
        # Picked with channels last, as they came. Another order would take other kernels.
        return vae.posterior(picked(pixels.permute(0, 2, 3, 1), places).permute(0, 3, 1, 2))

    return torch.stack(cache.outputs(bucket.digests, encode, pixels.device))


def encode_pictures(
    pictures: Pictures,
    codec: ImageCodec,
    patch_size: int,
    teacher: Teacher | None,
    cache: EncoderCache,
) -> Clean:
    width = teacher.model.config.hidden_size if teacher else 0
    latents = [pictures.noise[:0]]
    features, classes = ([pictures.noise.new_empty(0, width)] for _ in range(2))
    for bucket in pictures.buckets:
        pixels = bucket.pixels.permute(0, 3, 1, 2) / 127.5 - 1
        if isinstance(codec, Vae):
            posteriors = _posteriors(bucket, pixels, codec, cache)
            encoded = codec.draw(posteriors, bucket.posterior_noise)
        else:
            encoded = codec.encode(pixels, bucket.posterior_noise)
        latents.append(patchify(encoded, patch_size))
        if teacher:
            of_tokens, of_pictures = teacher.encode(pixels, bucket.grid)
            features.append(of_tokens)
            classes.append(of_pictures)
    if not teacher:
        return Clean(torch.cat(latents)[pictures.source_rows], features[0], classes[0])
    return Clean(
        torch.cat(latents)[pictures.source_rows],
        torch.cat(features)[pictures.source_rows],
        torch.cat(classes)[pictures.sources],
    )
