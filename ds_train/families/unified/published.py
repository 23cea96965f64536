"""Opens published BAGEL and LLaDA-o checkpoints, whose tensors have the model's own names.

Their configs describe the towers that they started from, so the tensors decide what they can.
"""

import math
from fnmatch import fnmatchcase
from pathlib import Path

from ds_train.errors import UserError
from ds_train.families.siglip import vision_config
from ds_train.families.sketches import shapes_on_hub
from ds_train.families.unified.architecture import (
    LATENT_PATCH,
    VIT_GRID,
    Architecture,
    language_config,
)
from ds_train.families.unified.model import position_table
from ds_train.families.unified.model_schema import Experts, UnifiedModel
from ds_train.pretrained import read_config
from ds_train.weights import LazyTensor, Weights, open_model_weights

KEY = "model.init_from"
EMBEDDINGS = "language_model.model.embed_tokens.weight"
HEAD = "language_model.lm_head.weight"
_REG = "reg_output_mlp.weight"
_LAYER = "language_model.model.layers.0."
_VIT = "vit_model.vision_model."


def open_release(location: str, ema: bool) -> dict[str, LazyTensor]:
    """A release may hold its EMA alone."""
    stored = open_model_weights(KEY, location, _file_names(ema))
    return {name: tensor for name, tensor in stored.items() if not name.startswith("repa_model.")}


def _file_names(ema: bool) -> list[str]:
    return ["ema.safetensors"] if ema else ["model.safetensors", "ema.safetensors"]


def _stored_shapes(location: str, ema: bool) -> dict[str, tuple[int, ...]]:
    return shapes_on_hub(location, _file_names(ema)) or {
        name: tensor.shape for name, tensor in open_release(location, ema).items()
    }


def read_architecture(model: UnifiedModel, location: str) -> Architecture:
    language = language_config(KEY, location, read_config(KEY, location, "llm_config.json"))
    vision = vision_config(**read_config(KEY, location, "vit_config.json"))
    stored = _stored_shapes(location, model.init_ema)
    if EMBEDDINGS not in stored:
        raise UserError(
            f"{KEY}: {location} is not a BAGEL or LLaDA-o checkpoint. A pretrained tower goes in "
            "model.vision.path or model.language.path."
        )
    language.vocab_size = stored[EMBEDDINGS][0]
    vision.num_hidden_layers = sum(fnmatchcase(name, f"{_VIT}*.mlp.fc1.bias") for name in stored)
    if model.understanding and not vision.num_hidden_layers:
        raise UserError(f"{KEY}: {location} has no ViT. Set model.understanding=false.")
    experts: Experts = "mlp" if f"{_LAYER}mlp_moe_gen.up_proj.weight" in stored else "dense"
    if f"{_LAYER}self_attn.q_proj_moe_gen.weight" in stored:
        experts = "mot"

    def grid_of(name: str) -> int | None:
        return math.isqrt(stored[name][0]) if name in stored else None

    learned_grid = grid_of(f"{_VIT}embeddings.position_embedding.weight")
    folder = str(Path(location).parent) if Path(location).is_file() else location
    return Architecture(
        language,
        vision,
        experts,
        qk_norm=f"{_LAYER}self_attn.q_norm.weight" in stored,
        vit_grid=grid_of("vit_pos_embed.pos_embed") or learned_grid or VIT_GRID,
        vit_rope=learned_grid is None,
        latent_grid=grid_of("latent_pos_embed.pos_embed") or model.latents.grid,
        latent_patch=model.latents.patch_size or LATENT_PATCH,
        interpolate_positions=False,
        vae=f"{folder}/ae.safetensors",
        reg_width=stored[_REG][0] if _REG in stored else 0,
    )


def open_published(location: str, ema: bool, architecture: Architecture) -> Weights:
    """The fixed tables are computed where a checkpoint leaves them out."""
    width = architecture.language.hidden_size

    def table(grid: int) -> LazyTensor:
        return LazyTensor.of((grid**2, width), lambda: position_table(grid, width))

    tables = {
        "vit_pos_embed.pos_embed": table(architecture.vit_grid),
        "latent_pos_embed.pos_embed": table(architecture.latent_grid),
    }
    return tables | open_release(location, ema)
