"""What makes an exported transformer a whole `Lumina2Pipeline`."""

from importlib.metadata import version

import torch
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto import modeling_auto

from ds_train.errors import UserError
from ds_train.export.folder import Folder
from ds_train.families.lumina.prompts import SYSTEM_PROMPTS
from ds_train.families.lumina.recipe import BUILTIN_TEXT_ENCODER, LuminaRecipe
from ds_train.nn.vae import Vae
from ds_train.pretrained import loading
from ds_train.weights import open_model_weights

_KEY = "encoders.text.path"
_STRIDE = 8  # written into the pipeline's code
_ALONE = "It holds the transformer alone, for Lumina2Transformer2DModel:"


def write_pipeline(recipe: LuminaRecipe, width: int, is_published: bool, out: Folder) -> None:
    """`width` is that of the text features which the weights take."""
    text, settings = recipe.encoders.text, recipe.encoders.vae
    if text.path == BUILTIN_TEXT_ENCODER or text.trust_remote_code:
        out.notes.append(f"{_ALONE} a pipeline needs one of transformers' own text encoders.")
        return
    if settings is None or settings.stride != _STRIDE:
        out.notes.append(f"{_ALONE} a pipeline needs a VAE with a stride of {_STRIDE}.")
        return
    try:
        with loading(_KEY, text.path):
            config = AutoConfig.from_pretrained(text.path, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(text.path, trust_remote_code=False)
        if (found := config.get_text_config().hidden_size) != width:
            raise UserError(f"{_KEY}: {text.path} is {found} wide, but the weights take {width}.")
        vae = Vae.load(settings, torch.device("cpu"), out.dtype).model
    except UserError as error:
        if not is_published:
            raise
        out.notes.append(f"{_ALONE} {error}")
        return

    vae.register_to_config(shift_factor=vae.config.shift_factor or 0.0, _name_or_path="")
    vae.save_pretrained(out.path / "vae")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(out.path / "tokenizer")
    config.dtype = out.dtype
    config.save_pretrained(out.path / "text_encoder")
    out.sharded("text_encoder/model.safetensors", open_model_weights(_KEY, text.path))
    classes = modeling_auto.MODEL_MAPPING_NAMES
    if config.is_encoder_decoder:
        classes = modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
    scheduler = "FlowMatchEulerDiscreteScheduler"
    out.json(
        "scheduler/scheduler_config.json", {"_class_name": scheduler, "shift": recipe.sample.shift}
    )
    index = {
        "_class_name": "Lumina2Pipeline",
        "_diffusers_version": version("diffusers"),
        "scheduler": ["diffusers", scheduler],
        "text_encoder": ["transformers", classes[config.model_type]],
        "tokenizer": ["transformers", type(tokenizer).__name__],
        "transformer": ["diffusers", "Lumina2Transformer2DModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    out.json("model_index.json", index)
    if is_published:  # whose own encoders, if it is a pipeline, are never read
        out.notes.append(f"Its encoders are {text.path} and {settings.path}: see encoders.*.path.")
    if (prompt := recipe.sampling_system_prompt()) == "none":
        out.notes.append(
            "It was trained without a system prompt, but the pipeline always adds one. "
            "Pass prompt_embeds to avoid that."
        )
    elif prompt != "real":
        out.notes.append(f"Call it with system_prompt={SYSTEM_PROMPTS.get(prompt, prompt)!r}.")
