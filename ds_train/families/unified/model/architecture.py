"""What defines a unified model beside its tokenizer: its towers' configs and its own settings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ds_train.checkpoint.pretrained import read_config
from ds_train.errors import UserError
from ds_train.families.backbones import (
    config_of,
    dense_config,
    siglip_config,
    sizes_in_config,
    stock_keys,
    values_of,
)
from ds_train.families.config_keys import KnownKeys
from ds_train.families.unified.recipe.model import Experts, UnifiedModel
from ds_train.nn.decoder import Config
from ds_train.recipe.family_schema import FLUX

VIT_GRID, LATENT_PATCH = 70, 2
_LANGUAGE_TYPES = ("llada", "llama", "mistral", "qwen2", "qwen3")
# LLaDA's own releases name their sizes otherwise.
_FROM_LLADA = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "mlp_hidden_size": "intermediate_size",
    "embedding_size": "vocab_size",
    "weight_tying": "tie_word_embeddings",
}
_FIXED_IN_LLADA = {
    "activation_type": "silu",
    "block_type": "llama",
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "rope": True,
    **dict.fromkeys(("include_bias", "include_qkv_bias", "bias_for_layer_norm"), False),
    **dict.fromkeys(("alibi", "attention_layer_norm", "input_emb_norm", "scale_logits"), False),
    "multi_query_attention": False,
}
_INERT_IN_LLADA = (
    *("init_cutoff_factor", "init_device", "init_fn", "init_std", "max_sequence_length"),
    *("block_group_size", "flash_attention", "precision", "rope_full_precision"),
    *("alibi_bias_max", "attention_layer_norm_with_affine", "mlp_ratio"),
)


@dataclass(frozen=True)
class Architecture:
    language: Config
    vision: Config
    """With only the layers that are kept."""
    experts: Experts
    qk_norm: bool
    vit_grid: int
    vit_rope: bool
    latent_grid: int
    latent_patch: int
    interpolate_positions: bool
    vae: str
    """Where the VAE is, unless the recipe says otherwise."""
    reg_width: int = 0
    """Of the class token that the weights were trained with."""
    meanings: Mapping[str, str] = field(default_factory=dict)
    """Recipe keys that decide what its tokens stand for, with their values in training."""

    def to_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return values | {"vision": values_of(self.vision), "language": values_of(self.language)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Architecture":
        return cls(**values | {tower: config_of(values[tower]) for tower in ("vision", "language")})

    def meaning(self, meanings: Mapping[str, str]) -> "Architecture":
        for key, value in meanings.items():
            if self.meanings.get(key, value) != value:
                raise UserError(
                    f"{key} is {value}, but the weights were trained with {self.meanings[key]}, "
                    "and their tokens would mean something else. Restore it."
                )
        return replace(self, meanings={**self.meanings, **meanings})

    def agreeing_with(self, model: UnifiedModel) -> "Architecture":
        """For trained weights, whose structure the recipe may repeat but not change."""
        stated = {
            "experts": (model.experts, self.experts),
            "qk_norm": (model.qk_norm, self.qk_norm),
            "vision.rope": (model.vision.rope, self.vit_rope),
        }
        for key, (wanted, found) in stated.items():
            if wanted not in (None, found):
                raise UserError(
                    f"model.{key} is {wanted}, but the weights that the run starts or resumes "
                    f"from have {found}. Remove the key."
                )
        if model.interpolate_positions is None:
            return self
        return replace(self, interpolate_positions=model.interpolate_positions)


def from_recipe(model: UnifiedModel) -> Architecture:
    tower, key = model.language, "model.language.path"
    if tower.path:
        language = language_config(key, tower.path, "config.json", model.ignore_config_keys)
    else:
        language = config_of({**tower.scratch_settings, **sizes_in_config(tower)})
    if language.model_type == "qwen3" and model.qk_norm is False:
        raise UserError(f"model.qk_norm: {tower.path} was trained with it. Remove the key.")

    vision = siglip_config(model.vision)
    if (kept := vision.num_hidden_layers + 1 + model.vision.select_layer) < 1:
        raise UserError(
            f"model.vision.select_layer leaves none of the {vision.num_hidden_layers} layers. "
            "With -1, all are kept."
        )
    vision.num_hidden_layers = kept
    if model.vision.rope and vision.hidden_size // vision.num_attention_heads % 4:
        raise UserError("model.vision.rope needs heads whose size is a multiple of 4.")
    if language.hidden_size % 4:
        raise UserError("model.language.width must be a multiple of 4, for the position tables.")
    own_grid = vision.image_size // vision.patch_size if model.vision.path else VIT_GRID
    return Architecture(
        language,
        vision,
        experts=model.experts or "mot",
        qk_norm=model.qk_norm is not False,
        vit_grid=model.vision.grid or own_grid,
        vit_rope=bool(model.vision.rope),
        latent_grid=model.latents.grid,
        latent_patch=model.latents.patch_size or LATENT_PATCH,
        interpolate_positions=bool(model.interpolate_positions),
        vae=FLUX,
    )


def language_keys(model_type: str) -> KnownKeys:
    stock = stock_keys("llama" if model_type == "llada" else model_type)
    # The published loaders set the first three themselves, and here the tensors decide.
    free = {*stock.free, "qk_norm", "layer_module", "freeze_und", "is_causal"}
    fixed = {**stock.fixed, "mlp_bias": False}
    if model_type == "llada":
        return KnownKeys(free | {*_FROM_LLADA, *_INERT_IN_LLADA}, fixed | _FIXED_IN_LLADA)
    return KnownKeys(free, fixed)


def language_config(key: str, location: str, file: str, ignored_keys: Collection[str]) -> Config:
    values = read_config(key, location, file)
    if (kind := values.get("model_type")) not in _LANGUAGE_TYPES:
        raise UserError(
            f"{key}: {location} is a model of type {kind!r}. "
            f"The language model must be one of: {', '.join(_LANGUAGE_TYPES)}."
        )
    known = language_keys(kind)
    is_stock = file == "config.json" and kind != "llada" and "auto_map" not in values
    asked = {"mlp_bias": values.get("mlp_bias")} if is_stock else values
    known.check(key, f"the {file} of {location}", asked, ignored_keys)
    values.pop("auto_map", None)
    if kind == "llada":  # Llama's layers, trained without a causal mask
        renamed = {ours: values[own] for own, ours in _FROM_LLADA.items() if values.get(own)}
        values = {**values, **renamed, "model_type": "llama"}
    return dense_config(key, location, values)
