"""Lumina as the loop sees it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

from ds_train.checkpoint.weights import Weights
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.errors import UserError
from ds_train.families.lumina import showing
from ds_train.families.lumina.batches import Batch, BatchMaker, Example
from ds_train.families.lumina.caching import LuminaCacher
from ds_train.families.lumina.layout import Layout
from ds_train.families.lumina.model import Block, NextDiT, initial_value, pack_flops
from ds_train.families.lumina.published import check_config, open_published
from ds_train.families.lumina.recipe import BUILTIN_TEXT_ENCODER, POOLING, LuminaRecipe
from ds_train.families.lumina.sampler import draw_pictures, sampling_texts
from ds_train.families.lumina.text import open_text_encoder
from ds_train.family import Family, Losses, Prompt, Shown
from ds_train.nn.encoders.encoder_cache import picked
from ds_train.nn.encoders.vae import ImageCodec, Pixels, Vae, vae_identity
from ds_train.nn.patches import patchify
from ds_train.objectives import flow

_PARTS = {
    "cap_embedder": "text",
    "context_refiner": "text",
    "x_embedder": "image",
    "noise_refiner": "image",
    "t_embedder": "time",
    "layers": "blocks",
    "final_layer": "output",
}


class Inputs(NamedTuple):
    latents: Tensor  # [patches, features]
    noise: Tensor  # [patches, features]
    t: Tensor  # [images]
    captions: Tensor  # [caption tokens, caption width]
    layout: Layout
    places: Tensor  # [pictures]


class Lumina(Family[LuminaRecipe]):
    recipe_type = LuminaRecipe
    blocks = (Block,)

    def __init__(self, recipe: LuminaRecipe) -> None:
        super().__init__(recipe)
        self.shape = recipe.model.architecture()
        self.text_encoder = open_text_encoder(recipe.encoders.text)
        self.codec: ImageCodec = Pixels()
        self.batches = BatchMaker(recipe, self.text_encoder.tokenize)
        self.terms = {"flow": 1.0}
        if recipe.flow.pooled_weight:
            self.terms["pooled"] = recipe.flow.pooled_weight

    def cost(self, visit: Visit) -> Cost:
        return self.batches.cost(visit)

    def remarks(self, sample: Sample) -> Sequence[str]:
        return self.batches.remarks(sample)

    def encode(self, sample: Sample) -> Example:
        return self.batches.encode(sample)

    def show(self, sample: Sample, encoded: Example) -> Sequence[Shown]:
        return showing.show(self, sample, encoded)

    def collate(self, samples: Sequence[Example]) -> Batch:
        return self.batches.collate(samples)

    def counts(self, batch: Batch) -> Mapping[str, float]:
        return dict.fromkeys(self.terms, batch.num_pictures)

    def flops(self, batch: Batch) -> float:
        return pack_flops(self.shape, batch.layout)

    def build_model(self) -> nn.Module:
        return NextDiT(self.shape, self.recipe.latent_channels, self.text_encoder.width)

    def initial_value(self, name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        return initial_value(name, shape, rng)

    def part_of(self, name: str) -> str:
        return _PARTS[name.partition(".")[0]]

    def published_weights(self, location: str, ema: bool) -> Weights:
        check_config(self.recipe.model, location)
        return open_published(location, ema)

    def load_encoders(self, device: torch.device, dtype: torch.dtype) -> None:
        recipe = self.recipe
        if self.is_cached and not recipe.sample.prompts:
            return
        self.text_encoder.load(device, dtype)
        if self.is_cached:  # only the previews need it, and their texts are known
            positives, negative = sampling_texts(recipe, recipe.sample.prompts)
            self.text_encoder.keep_only([*map(self.batches.tokenize, (*positives, negative))])
        if (settings := recipe.encoders.vae) is not None:
            self.codec = Vae.load(settings, device, dtype)

    def encoder_identities(self) -> dict[str, str]:
        vae = vae_identity(self.recipe.encoders.vae)
        return self.text_encoder.identities() | {"encoders.vae": vae}

    def cacher(self) -> LuminaCacher:
        return LuminaCacher(self)

    def sketch_encoders(self, dtype: torch.dtype) -> Mapping[str, nn.Module]:
        return showing.sketch_encoders(self, dtype)

    @property
    def has_costly_encoders(self) -> bool:
        encoders = self.recipe.encoders
        return encoders.vae is not None or encoders.text.path != BUILTIN_TEXT_ENCODER

    def prepare(self, batch: Batch) -> Inputs:
        latents = list(map(self._known_latents, batch.buckets, batch.digests))
        if "pooled" in self.terms:
            latents += [F.avg_pool2d(bucket, POOLING) for bucket in latents]
        patches = [patchify(bucket, self.shape.patch_size) for bucket in latents]
        captions = self._captions(batch)
        packed = torch.cat(patches) if patches else torch.empty_like(batch.noise)
        return Inputs(packed, batch.noise, batch.t, captions, batch.layout, batch.places)

    def latents_of(self, pictures: Tensor) -> Tensor:
        if pictures.is_floating_point():  # from a cache
            return pictures.float()
        return self.codec.encode(pictures.permute(0, 3, 1, 2) / 127.5 - 1)

    def _known_latents(self, images: Tensor, digests: Sequence[Hashable]) -> Tensor:
        if not (digests and self.recipe.encoders.vae):
            return self.latents_of(images)

        def encode(places: list[int]) -> Tensor:
            return self.latents_of(picked(images, places))

        return torch.stack(self.encoder_cache.outputs(digests, encode, images.device))

    def _captions(self, batch: Batch) -> Tensor:
        missing = [t for t, known in zip(batch.texts, batch.features, strict=True) if known is None]
        if not batch.texts:
            return batch.noise.new_empty(0, self.text_encoder.width)

        def encode(places: list[int]) -> Sequence[Tensor]:
            texts = [missing[place] for place in places]
            return self.text_encoder.encode(texts).split([len(text) for text in texts])

        new = iter(self.encoder_cache.outputs(missing, encode, batch.noise.device))
        return torch.cat([(next(new) if each is None else each).float() for each in batch.features])

    def losses(self, model: nn.Module, inputs: Inputs) -> Losses:
        latents, noise, t, captions, layout, places = inputs
        noisy = flow.noised(latents, noise, t[layout.image_of_patch, None])
        velocity = model(noisy, t, captions, layout)
        errors = flow.image_errors(velocity, latents, noise, layout.image_of_patch, len(t))

        shape = (len(self.terms), len(t) // len(self.terms))  # [terms, pictures]
        sums, binned, per_sample = {}, {}, {}
        for term, term_errors, times in zip(
            self.terms, errors.view(shape), t.view(shape), strict=True
        ):
            sums[term] = term_errors.sum()
            binned[f"loss_by_time/{term}"] = flow.bin_by_time(term_errors, times)
            per_sample[term] = torch.stack([term_errors.detach()[places], torch.ones_like(times)])
        return Losses(sums, binned, per_sample)

    def loss_weights(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        return self.terms

    def check_prompt(self, prompt: Prompt) -> None:
        if prompt.image:
            raise UserError("--image, sample.images: Lumina draws from text alone. Leave it out.")

    def generate(self, model: nn.Module, prompts: Sequence[Prompt]) -> Sequence[Image]:
        texts = [prompt.text for prompt in prompts]
        return draw_pictures(model, self.text_encoder, self.codec, self.recipe, texts)
