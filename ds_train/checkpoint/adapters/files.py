"""Finds an adapter's file, and the settings that were saved with it."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from ds_train.checkpoint.format import MANIFEST
from ds_train.checkpoint.pretrained import fetch, fetch_file, find_files, read_json
from ds_train.checkpoint.weights import Weights, open_weight_file
from ds_train.errors import UserError
from ds_train.recipe.names import HubName

PEFT_CONFIG, PEFT_FILE = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
DIFFUSERS_FILE, DIFFUSERS_PREFIX = "pytorch_lora_weights.safetensors", "transformer."
# Keys of a safetensors header.
CONFIG_KEY = "lora_adapter_metadata"
TRIGGER_KEY = "modelspec.trigger_phrase"
GAINS_KEY = "dora_scale_divides_by"
_USUAL_FILES = (PEFT_FILE, DIFFUSERS_FILE, "adapter_model.bin", "pytorch_lora_weights.bin")
_OF_MODELS = (MANIFEST, "config.json", "llm_config.json", "model_index.json", "model_args.json")
_OF_AN_ADAPTER = re.compile(r"\.(lora[._](A|B|down|up)|lokr_w1|hada_w1_a)\b")


class AdapterFile(NamedTuple):
    tensors: Weights
    config: dict[str, Any]
    """peft's, or empty."""
    metadata: dict[str, str]


def open_adapter_file(key: str, location: str) -> AdapterFile:
    """`location` is a file, a folder, or a repository or a file on the Hub."""
    path = _find(key, location)
    tensors, metadata = open_weight_file(path), dict[str, str]()
    if not any(map(_OF_AN_ADAPTER.search, tensors)):
        raise UserError(f"{key}: {location} holds no LoRA adapters.")
    if path.suffix == ".safetensors":
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
    if CONFIG_KEY in metadata:
        return AdapterFile(tensors, _embedded_config(key, path, metadata[CONFIG_KEY]), metadata)
    if not any(name.startswith(PEFT_PREFIX) for name in tensors):
        return AdapterFile(tensors, {}, metadata)
    if not (config := path.with_name(PEFT_CONFIG)).is_file():
        raise UserError(f"{key}: {location} needs its {PEFT_CONFIG} beside it, for its alpha.")
    return AdapterFile(tensors, read_json(config), metadata)


def holds_adapters(location: str) -> bool:
    """And no model. It downloads no model's weights."""
    with suppress(UserError):  # whoever opens it as a model reports that
        if (path := Path(location)).is_file():
            is_readable = path.suffix == ".safetensors" or path.name in _USUAL_FILES
            return is_readable and any(map(_OF_AN_ADAPTER.search, open_weight_file(path)))
        if find_files("", location, *_OF_MODELS):
            return False
        files = list(path.glob("*.safetensors"))
        if files and all(holds_adapters(str(file)) for file in files):
            return True
        return bool(find_files("", location, PEFT_CONFIG, DIFFUSERS_FILE))
    return False


def _find(key: str, location: str) -> Path:
    if Path(location).is_file():
        return Path(location)
    if (name := HubName.of(location)) and name.file:
        path = fetch_file(key, location)
        fetch(key, str(name._replace(file=None)), str(Path(name.file).with_name(PEFT_CONFIG)))
        return path
    names = find_files(key, location, *_USUAL_FILES)[:1]
    if len(names := names or find_files(key, location, "*.safetensors")) != 1:
        found = f"several files, such as {names[0]}" if names else "no .safetensors file"
        raise UserError(f"{key}: {location} has {found}. Name the adapter's file.")
    return fetch(key, location, names[0], PEFT_CONFIG) / names[0]


def _embedded_config(key: str, path: Path, text: str) -> dict[str, Any]:
    try:
        return {name.removeprefix(DIFFUSERS_PREFIX): v for name, v in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise UserError(f"{key}: the settings in the header of {path} are damaged.") from None
