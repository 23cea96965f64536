"""The frozen encoders: the VAE, and the DINO teacher of REPA and REG."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

from ds_train.checkpoint.pretrained import from_pretrained, read_config
from ds_train.errors import UserError
from ds_train.families.backbones import config_of
from ds_train.families.unified.data.packing import Bucket, LatentImages
from ds_train.families.unified.data.segments import Grid
from ds_train.families.unified.model.network import LatentRows
from ds_train.nn.encoders.cache import EncoderCache, picked
from ds_train.nn.encoders.meta import meta_transformer, meta_vae
from ds_train.nn.encoders.vae import ImageCodec, Pixels, Vae, to_images
from ds_train.nn.rows import patchify, unpatchify
from ds_train.objectives import flow
from ds_train.recipe.family_schema import VaeSection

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
        """[images, 3, height, width] in [-1, 1] -> each token's and each image's feature.

        The pixels are resized so that the teacher has one patch for each token.
        """
        size = tuple(side * self.model.config.patch_size for side in grid)
        if pixels.shape[2:] != size:
            pixels = F.interpolate(pixels, size, mode="bicubic", antialias=True).clamp(-1, 1)
        mean, deviation = pixels.new_tensor([_MEAN, _DEVIATION])[:, :, None, None]
        normalised = ((pixels + 1) / 2 - mean) / deviation
        states = self.model(normalised.to(self.model.dtype)).last_hidden_state.float()
        return states[:, -grid[0] * grid[1] :].flatten(0, 1), states[:, 0]


class Encoded(NamedTuple):
    """What the frozen encoders make of a pack's latent segments."""

    latents: Tensor  # [latents, features]
    features: Tensor  # [latents, teacher's width]
    classes: Tensor  # [images, teacher's width]

    def noised(self, images: LatentImages) -> LatentRows:
        t = images.t.float()[:, None]
        values = flow.noised(self.latents, images.noise, t[images.image_of_row])
        classes = images.class_noise
        if classes.shape[1]:
            classes = flow.noised(self.classes, classes, t)
        return LatentRows(values, classes, images.t, images.image_of_row, images.places)


class FrozenEncoders:
    def __init__(self, vae: VaeSection | None, patch_size: int) -> None:
        self.vae_settings, self._patch_size = vae, patch_size
        self.codec: ImageCodec = Pixels()
        self.teacher: Teacher | None = None
        self.cache = EncoderCache()

    def load(
        self, teacher: str | None, cache_bytes: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        if self.vae_settings:
            self.codec = Vae.load(self.vae_settings, device, dtype)
        self.teacher = Teacher.load(teacher, device, dtype) if teacher else None
        self.cache = EncoderCache(cache_bytes)

    def load_on_meta(self, teacher: str | None, dtype: torch.dtype) -> dict[str, nn.Module]:
        found = {}
        if self.vae_settings:
            self.codec = vae = meta_vae(self.vae_settings, dtype)
            found["VAE"] = vae.model
        if teacher:
            found["teacher"] = meta_transformer(_KEY, teacher, dtype)
            self.teacher = Teacher(found["teacher"])
        return found

    def decode(self, rows: Tensor, grid: Grid) -> Image:
        return to_images(self.codec.decode(unpatchify(rows, self._patch_size, *grid)))[0]

    def encode(self, images: LatentImages) -> Encoded:
        codec, teacher = self.codec, self.teacher
        width = teacher.model.config.hidden_size if teacher else 0
        latents = [images.noise[:0]]
        features, classes = ([images.noise.new_empty(0, width)] for _ in range(2))
        for bucket in images.buckets:
            pixels = bucket.pixels.permute(0, 3, 1, 2) / 127.5 - 1
            if isinstance(codec, Vae):
                posteriors = self._posteriors(bucket, pixels, codec)
                encoded = codec.draw(posteriors, bucket.posterior_noise)
            else:
                encoded = codec.encode(pixels, bucket.posterior_noise)
            latents.append(patchify(encoded, self._patch_size))
            if teacher:
                of_tokens, of_images = teacher.encode(pixels, bucket.grid)
                features.append(of_tokens)
                classes.append(of_images)
        if not teacher:
            return Encoded(torch.cat(latents)[images.source_rows], features[0], classes[0])
        return Encoded(
            torch.cat(latents)[images.source_rows],
            torch.cat(features)[images.source_rows],
            torch.cat(classes)[images.sources],
        )

    def _posteriors(self, bucket: Bucket, pixels: Tensor, vae: Vae) -> Tensor:
        if bucket.posteriors is not None:
            return bucket.posteriors

        def encode(places: list[int]) -> Tensor:
            # Picked with channels last, as they came. Another order would take other kernels.
            return vae.posterior(picked(pixels.permute(0, 2, 3, 1), places).permute(0, 3, 1, 2))

        return torch.stack(self.cache.outputs(bucket.digests, encode, pixels.device))
