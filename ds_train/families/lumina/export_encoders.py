"""The encoders beside an exported transformer, and what makes them a `Lumina2Pipeline`."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto import modeling_auto

from ds_train.checkpoint.export.folder import TOKENIZER_CLASS, ExportFolder
from ds_train.checkpoint.weights import open_model_weights
from ds_train.errors import UserError
from ds_train.families.lumina.recipe import BUILTIN_TEXT_ENCODER, SYSTEM_PROMPTS, LuminaRecipe
from ds_train.families.lumina.text_encoder import PretrainedEncoder
from ds_train.nn.encoders.vae import Vae
from ds_train.recipe.family_schema import VaeSection

_KEY = "encoders.text.path"
_STRIDE = 8  # written into the pipeline's code
_ALONE = "It is no pipeline. Load it with Lumina2Transformer2DModel:"


def write_local_encoders(recipe: LuminaRecipe, width: int, out: ExportFolder) -> None:
    """Those on the Hub need only be named. The weights take text features of this `width`."""
    text, vae = recipe.encoders.text, recipe.encoders.vae
    try:
        if vae and Path(vae.path).is_absolute():
            _write_vae(_open_vae(vae, out), out)
        if Path(text.path).is_absolute() and not text.trust_remote_code:
            _write_text_encoder(_open_text_encoder(recipe, width), out)
    except UserError as error:
        out.notes.append(f"It lacks an encoder. {error}")


def write_pipeline(recipe: LuminaRecipe, width: int, is_published: bool, out: ExportFolder) -> None:
    text, settings = recipe.encoders.text, recipe.encoders.vae
    is_stock = text.path != BUILTIN_TEXT_ENCODER and not text.trust_remote_code
    if not (is_stock and settings and settings.stride == _STRIDE):
        lacking = f"a VAE with a stride of {_STRIDE}" if is_stock else "a stock text encoder"
        out.notes.append(f"{_ALONE} a pipeline needs {lacking}.")
        write_local_encoders(recipe, width, out)
        return
    try:
        encoder, vae = _open_text_encoder(recipe, width), _open_vae(settings, out)
    except UserError as error:
        if not is_published:
            raise
        out.notes.append(f"{_ALONE} {error}")
        return
    _write_vae(vae, out)
    _write_text_encoder(encoder, out)

    classes = modeling_auto.MODEL_MAPPING_NAMES
    if encoder.config.is_encoder_decoder:
        classes = modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
    scheduler = "FlowMatchEulerDiscreteScheduler"
    out.json(
        "scheduler/scheduler_config.json", {"_class_name": scheduler, "shift": recipe.sample.shift}
    )
    index = {
        "_class_name": "Lumina2Pipeline",
        "_diffusers_version": version("diffusers"),
        "scheduler": ["diffusers", scheduler],
        "text_encoder": ["transformers", classes[encoder.config.model_type]],
        "tokenizer": ["transformers", TOKENIZER_CLASS],
        "transformer": ["diffusers", "Lumina2Transformer2DModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    out.json("model_index.json", index)
    if (prompt := recipe.sampling_system_prompt()) == "none":
        out.notes.append(
            "It was trained without a system prompt, but the pipeline always adds one. "
            "Pass prompt_embeds to avoid that."
        )
    elif prompt != "real":
        out.notes.append(f"Call it with system_prompt={SYSTEM_PROMPTS.get(prompt, prompt)!r}.")


def _open_text_encoder(recipe: LuminaRecipe, width: int) -> PretrainedEncoder:
    encoder = PretrainedEncoder(settings := recipe.encoders.text)
    if encoder.width != width:
        raise UserError(
            f"{_KEY}: {settings.path} is {encoder.width} wide, but the weights take {width}."
        )
    return encoder


def _write_text_encoder(encoder: PretrainedEncoder, out: ExportFolder) -> None:
    files = ("model.safetensors", "pytorch_model.bin")
    names = [Path(encoder.subfolders.model, file).as_posix() for file in files]
    weights = open_model_weights(_KEY, encoder.settings.path, names)
    out.sharded("text_encoder/model.safetensors", weights)
    encoder.config.dtype = out.dtype
    encoder.config.save_pretrained(out.path / "text_encoder")
    tokenizer = encoder.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    out.tokenizer(tokenizer, "tokenizer")


def _open_vae(settings: VaeSection, out: ExportFolder) -> Any:
    return Vae.load(settings, torch.device("cpu"), out.dtype).model


def _write_vae(vae: Any, out: ExportFolder) -> None:
    vae.register_to_config(shift_factor=vae.config.shift_factor or 0.0, _name_or_path="")
    vae.save_pretrained(out.path / "vae")
