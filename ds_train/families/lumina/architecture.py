"""What defines a Lumina: its sizes, and the frozen encoders of its weights. Imports no torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.checkpoint.description import read_description
from ds_train.checkpoint.pretrained import find_files, read_config


@dataclass(frozen=True)
class Architecture:
    width: int
    layers: int
    heads: int
    kv_heads: int
    rope_dims: tuple[int, int, int]
    refiner_layers: int = 2
    patch_size: int = 2
    ffn_multiple: int = 256
    ffn_multiplier: float = 1.0
    qk_norm: bool = True
    qk_norm_eps: float = 1e-5
    norm_eps: float = 1e-5

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def ffn_width(self) -> int:
        wanted = int(self.ffn_multiplier * 4 * self.width)
        return self.ffn_multiple * math.ceil(wanted / self.ffn_multiple)


SIZES = {
    "2B": Architecture(2304, 26, 24, 8, (32, 32, 32)),
    "3B": Architecture(2592, 30, 24, 8, (36, 36, 36)),
    "4B": Architecture(2880, 32, 24, 8, (40, 40, 40)),
    "7B": Architecture(3840, 32, 32, 8, (40, 40, 40)),
    "tiny": Architecture(
        96, 3, 6, 3, (4, 6, 6), refiner_layers=1, patch_size=4, ffn_multiple=32, ffn_multiplier=0.5
    ),
}
_SHARED_KEYS = {
    "patch_size": "patch_size",
    "ffn_multiple": "multiple_of",
    "ffn_multiplier": "ffn_dim_multiplier",
    "norm_eps": "norm_eps",
}
# For each published layout, what its config calls our sizes.
PUBLISHED_KEYS = {
    "upstream": _SHARED_KEYS
    | {"width": "dim", "layers": "n_layers", "refiner_layers": "n_refiner_layers"}
    | {"heads": "n_heads", "kv_heads": "n_kv_heads", "rope_dims": "axes_dims"}
    | {"qk_norm": "qk_norm"},
    "diffusers": _SHARED_KEYS
    | {"width": "hidden_size", "layers": "num_layers", "refiner_layers": "num_refiner_layers"}
    | {"heads": "num_attention_heads", "kv_heads": "num_kv_heads", "rope_dims": "axes_dim_rope"},
}

AUTO = "auto"
RELEASE = "Alpha-VLLM/Lumina-Image-2.0"
_KEY = "model.init_from"
_TEXT, _VAE = "text_encoder/config.json", "vae/config.json"


class Subfolders(NamedTuple):
    """Both are empty for a model that is no pipeline."""

    model: str
    tokenizer: str

    @classmethod
    def of(cls, key: str, location: str) -> "Subfolders":
        return cls("text_encoder", "tokenizer") if find_files(key, location, _TEXT) else cls("", "")


def encoders_of(location: str | None) -> dict[str, Any]:
    """As a recipe's `encoders`: those beside the weights, or named there, or else the release's."""
    encoders: dict[str, Any] = {"text": {"path": RELEASE}, "vae": {"path": RELEASE}}
    if location is None:
        return encoders
    if Path(location).name == "transformer" and Path(location).is_dir():
        location = str(Path(location).parent)
    if description := read_description(_KEY, location):
        encoders |= description.recipe.get("encoders", {})
    held = find_files(_KEY, location, _TEXT, _VAE)
    if _TEXT in held:
        encoders["text"] = {"path": location}
    if _VAE in held:
        config = read_config(_KEY, location, _VAE)
        encoders["vae"] = {
            "path": location,
            "channels": config["latent_channels"],
            "stride": 2 ** (len(config["block_out_channels"]) - 1),
        }
    return encoders
