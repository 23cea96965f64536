"""Finds the frozen encoders that belong to published weights. Imports no torch."""

from pathlib import Path
from typing import Any, NamedTuple

from ds_train.checkpoint.pretrained import find_files, read_config
from ds_train.export.description import read_description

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
