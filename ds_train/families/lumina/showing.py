"""Lumina for `ds-train check`: a sample's caption and crop, and the encoders' shapes."""

from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import nn

from ds_train.data.records.captions import find_captions
from ds_train.families.lumina.batches import Example
from ds_train.families.lumina.prompts import training_text
from ds_train.families.lumina.text import PretrainedEncoder
from ds_train.families.sketches import sketch_transformer, sketch_vae
from ds_train.family import Sample, Shown

if TYPE_CHECKING:
    from ds_train.families.lumina.family import Lumina


def show(family: "Lumina", sample: Sample, example: Example) -> list[Shown]:
    note = f"{1 - example.views[0].t:.0%} noise"
    if example.picture.is_floating_point():
        size = "x".join(map(str, example.picture.shape))
        crop = Shown("", note=f"cached latents, {size}, {note}")
    else:
        crop = Shown(Image.fromarray(example.picture.numpy()), has_loss=True, note=note)
    return [crop, _caption(family, sample, example)]


def _caption(family: "Lumina", sample: Sample, example: Example) -> Shown:
    encoder, recipe = family.text_encoder, family.recipe
    field, captions = find_captions(sample.files, recipe.captions.fields)
    texts = (training_text(recipe.captions.system_prompt, field, each) for each in captions)
    text = next((text for text in texts if encoder.tokenize(text) == example.text), None)
    if not text:
        return Shown("", note="caption dropped" if text is None else "blank caption")
    if len(example.text) < (limit := recipe.encoders.text.max_tokens):
        return Shown(text)
    if isinstance(encoder, PretrainedEncoder):
        text = encoder.tokenizer.decode(example.text, skip_special_tokens=True)
    return Shown(text, note=f"cut at {limit:,} tokens")


def sketch_encoders(family: "Lumina", dtype: torch.dtype) -> dict[str, nn.Module]:
    encoder, settings, found = family.text_encoder, family.recipe.encoders, {}
    if family.is_cached:  # at most the VAE stays, for the previews
        kept = settings.vae if family.recipe.sample.prompts else None
        return {"VAE": sketch_vae(kept, dtype).model} if kept else {}
    if isinstance(encoder, PretrainedEncoder):
        text = settings.text
        model = sketch_transformer(
            "encoders.text.path", text.path, dtype, text.trust_remote_code, encoder.subfolders.model
        )
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        model.config.use_cache = False
        encoder.settings = text.model_copy(update={"cache": 0})  # which only `load` sets up
        found["text encoder"] = encoder.model = model
    else:
        encoder.load(torch.device("meta"), dtype)
    if settings.vae:
        family.codec = vae = sketch_vae(settings.vae, dtype)
        found["VAE"] = vae.model
    return found
