"""Lumina's cache: an image's latents at every resolution, and the features of all its captions."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.checkpoint.pretrained import fingerprint
from ds_train.data.records.images import main_image
from ds_train.data.samples import Sample
from ds_train.families.lumina.data import BatchMaker, latents_name, mask_name, text_name
from ds_train.families.lumina.encoders import FrozenEncoders
from ds_train.families.lumina.recipe import LuminaRecipe, LuminaSource, training_text
from ds_train.families.lumina.text_encoder import PretrainedEncoder, Tokens
from ds_train.nn.encoders.vae import vae_fingerprint
from ds_train.recipe.data_schema import ALPHA, OWN_FILE, Source

_OF_SOURCES = {"trigger", "caption_prefix", "caption_suffix"}
_OF_SOURCES |= {"flip", "upscale", "random_crop", "resolution"}


class CacheInputs(NamedTuple):
    crops: dict[str, np.ndarray]  # by their latents' name: [height, width, 3], uint8
    masks: dict[str, np.ndarray]  # by name: [latent rows, latent columns]
    texts: list[Tokens]


@dataclass(frozen=True)
class LuminaCacher:
    recipe: LuminaRecipe
    batches: BatchMaker
    encoders: FrozenEncoders

    def settings(self) -> dict[str, str]:
        recipe = self.recipe
        text, captions = recipe.encoders.text, recipe.captions
        encoder = self.encoders.text
        subfolder = encoder.subfolders.model if isinstance(encoder, PretrainedEncoder) else ""
        sizes = (" ".join(f"{w}x{h}" for w, h in each) for each in self.batches.buckets)
        return {
            "family": "lumina",
            "encoders.text.path": fingerprint(str(Path(text.path, subfolder))),
            "encoders.text.max_tokens": str(text.max_tokens),
            "encoders.vae": vae_fingerprint(recipe.encoders.vae),
            "data.resolutions": "; ".join(sorted(sizes)),
            "data.max_pixels": str(recipe.data.max_pixels),
            "captions.fields": json.dumps(captions.fields),
            "captions.system_prompt": captions.system_prompt,
        }

    def source_settings(self, source: Source) -> dict[str, str]:
        stated = source.model_dump(include=_OF_SOURCES, exclude_defaults=True)
        assert isinstance(source, LuminaSource)
        if source.mask:
            stated["mask"] = ALPHA if source.mask == ALPHA else OWN_FILE
        return {key: json.dumps(value, ensure_ascii=False) for key, value in stated.items()}

    def keeps_images(self, source: Source) -> bool:
        return isinstance(source, LuminaSource) and source.random_crop

    def still_running(self, source: Source) -> list[str]:
        assert isinstance(source, LuminaSource)
        reasons = []
        if source.varies_captions:
            key = "shuffle_tags" if source.shuffle_tags else "tag_dropout"
            reasons.append(f"the text encoder must still run, as {key} makes new captions")
        if source.random_crop and self.recipe.encoders.vae:
            reasons.append("the VAE must still run, as random_crop makes new crops")
        return reasons

    def inputs(self, sample: Sample) -> CacheInputs:
        recipe, batches, visit = self.recipe, self.batches, sample.visit
        source, image_field = visit.settings, main_image(visit.members, recipe.data.max_pixels)
        field, captions = batches.captions(sample)
        texts = [training_text(recipe.captions.system_prompt, field, each) for each in captions]
        inputs = CacheInputs({}, {}, [batches.tokenize(text) for text in (*texts, "")])
        if source.random_crop:
            return inputs
        buckets = [batches.bucket(visit, image_field, n) for n in batches.resolutions_of(source)]
        for bucket, crop in zip(buckets, batches.crops(sample, image_field, buckets), strict=True):
            inputs.crops[latents_name(bucket)] = crop.pixels.numpy()
            if source.flip:  # a VAE does not commute with mirroring
                inputs.crops[latents_name(bucket, True)] = crop.pixels.flip(1).numpy()
            if crop.mask is not None:
                inputs.masks[mask_name(bucket)] = crop.mask.numpy()
        return inputs

    def outputs(self, inputs: Sequence[CacheInputs]) -> list[dict[str, Tensor]]:
        texts = list(dict.fromkeys(text for each in inputs for text in each.texts))
        encoded = self.encoders.text.encode(texts)
        features = dict(zip(texts, encoded.split([len(text) for text in texts]), strict=True))
        outputs = [{text_name(text): features[text] for text in each.texts} for each in inputs]
        owners = defaultdict(list)
        for number, each in enumerate(inputs):
            outputs[number] |= {name: torch.from_numpy(mask) for name, mask in each.masks.items()}
            for name in each.crops:
                owners[name].append(number)
        for name, numbers in owners.items():
            pixels = torch.from_numpy(np.stack([inputs[number].crops[name] for number in numbers]))
            latents = self.encoders.latents_of(pixels.to(encoded.device))
            for number, own in zip(numbers, latents, strict=True):
                outputs[number][name] = own
        return outputs
