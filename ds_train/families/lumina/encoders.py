"""Lumina's frozen encoders, and the model's inputs that they make of a micro-batch."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_train.families.lumina.data import Batch
from ds_train.families.lumina.model import PackIndex
from ds_train.families.lumina.recipe import BUILTIN_TEXT_ENCODER, POOLING, LuminaRecipe
from ds_train.families.lumina.text_encoder import open_text_encoder
from ds_train.family import EncoderUse
from ds_train.nn.encoders.cache import EncoderCache, picked
from ds_train.nn.encoders.meta import meta_vae
from ds_train.nn.encoders.vae import ImageCodec, Pixels, Vae, vae_identity
from ds_train.nn.rows import patchify


class Inputs(NamedTuple):
    latents: Tensor  # [patches, features]
    noise: Tensor  # [patches, features]
    t: Tensor  # [images]
    captions: Tensor  # [caption tokens, caption width]
    layout: PackIndex
    places: Tensor  # [images]
    mask: Tensor | None = None  # [patches, latents of a patch]


class FrozenEncoders:
    def __init__(self, recipe: LuminaRecipe) -> None:
        self.recipe, self._patch_size = recipe, recipe.model.architecture().patch_size
        self.text = open_text_encoder(recipe.encoders.text)
        self.codec: ImageCodec = Pixels()
        self.cache = EncoderCache()

    @property
    def are_costly(self) -> bool:
        settings = self.recipe.encoders
        return settings.vae is not None or settings.text.path != BUILTIN_TEXT_ENCODER

    def identities(self) -> dict[str, str]:
        return self.text.identities() | {"encoders.vae": vae_identity(self.recipe.encoders.vae)}

    def load(self, use: EncoderUse, device: torch.device, dtype: torch.dtype) -> None:
        reads_texts, reads_images = self._needs(use)
        if reads_texts or use.prompts:
            self.text.load(device, dtype)
        if use.prompts and not reads_texts:  # only the previews need it, and their texts are known
            positives, negative = self.recipe.sampling_texts([each.text for each in use.prompts])
            self.text.keep_only([*map(self.text.tokenize, (*positives, negative))])
        if (settings := self.recipe.encoders.vae) and (reads_images or use.prompts):
            self.codec = Vae.load(settings, device, dtype)
        self.cache = EncoderCache(use.cache_bytes)

    def load_on_meta(self, use: EncoderUse, dtype: torch.dtype) -> dict[str, nn.Module]:
        """Returns those that would stay on the device."""
        found, (reads_texts, reads_images) = {}, self._needs(use)
        if reads_texts and (model := self.text.load_on_meta(dtype)):
            found["text encoder"] = model
        if (settings := self.recipe.encoders.vae) and (reads_images or use.prompts):
            self.codec = vae = meta_vae(settings, dtype)
            found["VAE"] = vae.model
        return found

    def prepare(self, batch: Batch) -> Inputs:
        latents = list(map(self._known_latents, batch.buckets, batch.digests))
        if self.recipe.flow.pooled_weight:
            latents += [F.avg_pool2d(bucket, POOLING) for bucket in latents]
        patches = [patchify(bucket, self._patch_size) for bucket in latents]
        captions = self._captions(batch)
        packed = torch.cat(patches) if patches else torch.empty_like(batch.noise)
        return Inputs(
            packed, batch.noise, batch.t, captions, batch.layout, batch.places, batch.mask
        )

    def latents_of(self, images: Tensor) -> Tensor:
        if images.is_floating_point():  # from a cache
            return images.float()
        return self.codec.encode(images.permute(0, 3, 1, 2) / 127.5 - 1)

    def _needs(self, use: EncoderUse) -> tuple[bool, bool]:
        """Whether samples need the text encoder, and the VAE."""
        sources = (*self.recipe.data.sources, *self.recipe.validation.sources)
        return (
            not use.is_cached or any(source.varies_captions for source in sources),
            not use.is_cached or any(source.random_crop for source in sources),
        )

    def _known_latents(self, images: Tensor, digests: Sequence[Hashable]) -> Tensor:
        if not (digests and self.recipe.encoders.vae):
            return self.latents_of(images)

        def encode(places: list[int]) -> Tensor:
            return self.latents_of(picked(images, places))

        return torch.stack(self.cache.outputs(digests, encode, images.device))

    def _captions(self, batch: Batch) -> Tensor:
        missing = [t for t, known in zip(batch.texts, batch.features, strict=True) if known is None]
        if not batch.texts:
            return batch.noise.new_empty(0, self.text.width)

        def encode(places: list[int]) -> Sequence[Tensor]:
            texts = [missing[place] for place in places]
            return self.text.encode(texts).split([len(text) for text in texts])

        new = iter(self.cache.outputs(missing, encode, batch.noise.device))
        return torch.cat([(next(new) if each is None else each).float() for each in batch.features])
