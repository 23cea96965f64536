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
from ds_train.data.records.buckets import nearest_bucket
from ds_train.data.records.captions import find_captions
from ds_train.data.records.images import main_image
from ds_train.data.records.reduced import LazyImage
from ds_train.data.samples import Sample
from ds_train.families.lumina.data import BatchMaker, latents_name, text_name
from ds_train.families.lumina.encoders import FrozenEncoders
from ds_train.families.lumina.recipe import LuminaRecipe, training_text
from ds_train.families.lumina.text_encoder import PretrainedEncoder, Tokens
from ds_train.nn.encoders.vae import vae_fingerprint


class CacheInputs(NamedTuple):
    crops: dict[str, np.ndarray]  # by their latents' name: [height, width, 3], uint8
    texts: list[Tokens]


@dataclass(frozen=True)
class LuminaCacher:
    recipe: LuminaRecipe
    batches: BatchMaker
    encoders: FrozenEncoders
    keeps_images = False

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

    def inputs(self, sample: Sample) -> CacheInputs:
        recipe, batches, members = self.recipe, self.batches, sample.visit.members
        image_field = main_image(members, recipe.data.max_pixels)
        field, captions = find_captions(sample.files, recipe.captions.fields)
        image = LazyImage(sample.files[image_field], recipe.data.reduced_decoding)
        buckets = [nearest_bucket(members[image_field][2:], sizes) for sizes in batches.buckets]
        texts = [training_text(recipe.captions.system_prompt, field, each) for each in captions]
        return CacheInputs(
            {latents_name(each): np.array(image.cover_and_crop(each)) for each in buckets},
            [batches.tokenize(text) for text in (*texts, "")],
        )

    def outputs(self, inputs: Sequence[CacheInputs]) -> list[dict[str, Tensor]]:
        texts = list(dict.fromkeys(text for each in inputs for text in each.texts))
        encoded = self.encoders.text.encode(texts)
        features = dict(zip(texts, encoded.split([len(text) for text in texts]), strict=True))
        outputs = [{text_name(text): features[text] for text in each.texts} for each in inputs]
        owners = defaultdict(list)
        for number, each in enumerate(inputs):
            for name in each.crops:
                owners[name].append(number)
        for name, numbers in owners.items():
            pixels = torch.from_numpy(np.stack([inputs[number].crops[name] for number in numbers]))
            latents = self.encoders.latents_of(pixels.to(encoded.device))
            for number, own in zip(numbers, latents, strict=True):
                outputs[number][name] = own
        return outputs
