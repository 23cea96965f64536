"""SigLIP vision towers: their configs, and their pretrained weights."""

from typing import Any

from ds_train.checkpoint.pretrained import read_config
from ds_train.checkpoint.weights import LazyTensor, open_model_weights, renamed
from ds_train.errors import UserError
from ds_train.families.backbones import config_of, sizes_in_config
from ds_train.nn.decoder import Config
from ds_train.recipe.towers import Tower

_KEY = "model.vision.path"


def vision_config(**values: Any) -> Config:
    return config_of(values | {"model_type": "siglip_vision_model", "attention_dropout": 0.0})


def siglip_config(tower: Tower) -> Config:
    if not tower.path:
        return vision_config(**sizes_in_config(tower))
    stored = read_config(_KEY, tower.path)
    if (kind := stored.get("model_type")) not in ("siglip", "siglip_vision_model"):
        raise UserError(
            f"{_KEY}: {tower.path} is a model of type {kind!r}. Name a SigLIP or "
            "SigLIP2 of fixed resolution, such as google/siglip2-base-patch16-224."
        )
    return vision_config(**stored.get("vision_config", stored))


def open_siglip(location: str) -> dict[str, LazyTensor]:
    return renamed(open_model_weights(_KEY, location), {r"^(vision_model\.)?(encoder\.)?": ""})
