"""Pretrained language and vision towers, and the files that let a checkpoint stand without them."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from ds_train.checkpoint.pretrained import loading, read_config, read_json
from ds_train.checkpoint.weights import LazyTensor, open_model_weights, renamed
from ds_train.data.records.tokenizers import Tokenizer, open_tokenizer
from ds_train.errors import UserError
from ds_train.families.config_keys import KnownKeys
from ds_train.nn.decoder import DENSE_TYPES, Config
from ds_train.recipe.family_schema import Tower

MODEL_FILES_VERSION = 1
_ARCHITECTURE = "architecture.json"
_VISION_KEY = "model.vision.path"
_CONFIG_KEYS = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "mlp_width": "intermediate_size",
    "vocabulary": "vocab_size",
    "patch_size": "patch_size",
    "tile_size": "image_size",
}


def config_of(values: Mapping[str, Any]) -> Config:
    """One of transformers' own config classes. No code that a model brings is ever run."""
    return AutoConfig.for_model(**{k: v for k, v in values.items() if k != "auto_map"})


def sizes_in_config(tower: Tower) -> dict[str, int]:
    return {_CONFIG_KEYS[name]: size for name, size in tower.sizes().items()}


def values_of(config: Config) -> dict[str, Any]:
    return json.loads(config.to_json_string(use_diff=False))


def stock_keys(model_type: str) -> KnownKeys:
    """Those with which transformers builds such a model's layers, as they are built here."""
    own = AutoConfig.for_model(model_type).to_dict().keys() | {"rope_theta", "rope_scaling"}
    # transformers has these for other models. Published files carry them, and nothing reads them.
    stray = {"head_dim", "pretraining_tp", "is_llama_config", "vision_use_head"}
    fixed = {"partial_rotary_factor": 1, "rope_interleaved": False, "use_mrope": False}
    return KnownKeys(own | stray, fixed)


def dense_config(
    key: str,
    location: str,
    values: Mapping[str, Any] | None = None,
    ignored_keys: Collection[str] = (),
) -> Config:
    """`values` are those of the model's config.json, if they have been read already.

    Unless the model brings its own code, its function is transformers', which ignores other keys.
    """
    values = read_config(key, location) if values is None else values
    if (kind := values.get("model_type")) not in DENSE_TYPES:
        raise UserError(
            f"{key}: {location} is a model of type {kind!r}. "
            f"The language model must be one of: {', '.join(DENSE_TYPES)}."
        )
    if "quantization_config" in values:
        raise UserError(f"{key}: {location} is quantised. Name the model that it was made from.")
    if "auto_map" in values:
        stock_keys(kind).check(key, f"the config.json of {location}", values, ignored_keys)
    with loading(key, location):
        config = config_of(values)
    if (rope := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        raise UserError(f"{key}: {location} has {rope} positions, which packing would change.")
    return config


def check_length(config: Config, max_tokens: int, each_has_a_position: bool = True) -> None:
    """A sliding window is not applied, so a sample must fit inside it."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
    limit = window or (config.max_position_embeddings if each_has_a_position else max_tokens)
    if max_tokens > limit:
        raise UserError(
            f"chat.max_tokens: the language model sees at most {limit:,} tokens. Lower it to that."
        )


def dense_weights(key: str, location: str, config: Config) -> dict[str, LazyTensor]:
    stored = open_model_weights(key, location)
    return untied({name.removeprefix("model."): value for name, value in stored.items()}, config)


def untied(
    weights: dict[str, LazyTensor], config: Config, prefix: str = ""
) -> dict[str, LazyTensor]:
    """A tied matrix may be stored under either name, or both. The model knows it by the first."""
    if config.tie_word_embeddings and (head := weights.pop(f"{prefix}lm_head.weight", None)):
        weights.setdefault(f"{prefix}embed_tokens.weight", head)
    return weights


def save_model_files(folder: Path, architecture: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    text = json.dumps({"version": MODEL_FILES_VERSION, **architecture}, indent=1)
    (folder / _ARCHITECTURE).write_text(text)
    tokenizer.save_pretrained(folder)


def load_model_files(folder: Path) -> tuple[dict[str, Any], Tokenizer]:
    architecture = read_json(folder / _ARCHITECTURE)
    if (version := architecture.pop("version")) > MODEL_FILES_VERSION:
        raise UserError(f"{folder} has model file format {version}. Upgrade ds_train.")
    return architecture, open_tokenizer("the checkpoint's tokenizer", str(folder))


def vision_config(**values: Any) -> Config:
    return config_of(values | {"model_type": "siglip_vision_model", "attention_dropout": 0.0})


def siglip_config(tower: Tower) -> Config:
    if not tower.path:
        return vision_config(**sizes_in_config(tower))
    stored = read_config(_VISION_KEY, tower.path)
    if (kind := stored.get("model_type")) not in ("siglip", "siglip_vision_model"):
        raise UserError(
            f"{_VISION_KEY}: {tower.path} is a model of type {kind!r}. Name a SigLIP or "
            "SigLIP2 of fixed resolution, such as google/siglip2-base-patch16-224."
        )
    return vision_config(**stored.get("vision_config", stored))


def open_siglip(location: str) -> dict[str, LazyTensor]:
    return renamed(
        open_model_weights(_VISION_KEY, location), {r"^(vision_model\.)?(encoder\.)?": ""}
    )
