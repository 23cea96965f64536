"""Opens published BAGEL, LLaDA-o and MODUS checkpoints, whose tensors have the model's own names.

Their configs describe the towers that they started from, so the tensors decide what they can.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from ds_train.checkpoint.description import read_description
from ds_train.checkpoint.pretrained import find_files, headers_only, read_config
from ds_train.checkpoint.weights import (
    LazyTensor,
    Weights,
    open_model_weights,
    open_weight_files,
    weight_files,
)
from ds_train.errors import UserError
from ds_train.families.backbones import stock_keys, vision_config
from ds_train.families.config_keys import KnownKeys
from ds_train.families.unified.model.architecture import (
    LATENT_PATCH,
    VIT_GRID,
    Architecture,
    language_config,
)
from ds_train.families.unified.model.network import position_table
from ds_train.families.unified.recipe.model import Experts, UnifiedModel
from ds_train.nn.decoder import Config

KEY = "model.init_from"
EMBEDDINGS = "language_model.model.embed_tokens.weight"
HEAD = "language_model.lm_head.weight"
_REG = "reg_output_mlp.weight"
_LAYER = "language_model.model.layers.0."
_VIT = "vit_model.vision_model."
VAE_FILE = "ae.safetensors"
DESCRIBED = ("experts", "latent_patch", "interpolate_positions", "meanings")
"""What an export's description has of its architecture, as its tensors need not show it."""
_OF_OTHER_MODELS = ("repa_model.", "encoder.", "decoder.")  # the teacher's and the VAE's


def open_release(location: str, ema: bool) -> dict[str, LazyTensor]:
    stored = open_model_weights(KEY, location) if Path(location).is_file() else _open(location, ema)
    return {name: each for name, each in stored.items() if not name.startswith(_OF_OTHER_MODELS)}


def _open(location: str, ema: bool) -> dict[str, LazyTensor]:
    """A release may hold its EMA alone."""
    stems = ["ema"] if ema else ["model", "ema"]
    for stem in stems:
        name = f"{stem}.safetensors"
        files = weight_files(KEY, location, name)
        if files != [name] and (
            of_ranks := find_files(KEY, location, f"{stem}.*-of-*.safetensors")
        ):
            _check_rank_files(KEY, location, of_ranks)
            files = of_ranks
        if files := [file for file in files if file != VAE_FILE]:  # BAGEL's index lists it too
            return _joined(open_weight_files(KEY, location, files))
    raise UserError(f"{KEY}: {location} has no {' or '.join(f'{s}.safetensors' for s in stems)}.")


def vision_keys() -> KnownKeys:
    """The published loaders set `rope` themselves, and here the tensors decide."""
    stock = stock_keys("siglip_vision_model")
    return KnownKeys({*stock.free, "rope"}, {"num_channels": 3})


def _read_configs(model: UnifiedModel, location: str) -> tuple[Config, Config]:
    key = "model.init_config" if model.init_config else KEY
    if not find_files(key, location, "llm_config.json"):
        raise UserError(
            f"{key}: {location} has no llm_config.json. If model.init_from holds weights alone, "
            "set model.init_config to the release that they descend from. A pretrained tower goes "
            "in model.vision.path or model.language.path."
        )
    language = language_config(key, location, "llm_config.json", model.ignore_config_keys)
    vision = read_config(key, location, "vit_config.json")
    vision_keys().check(key, f"the vit_config.json of {location}", vision, model.ignore_config_keys)
    return language, vision_config(**vision)


def _vae_location(folder: str) -> str:
    """An export holds a VAE of another kind than FLUX's as diffusers saves it."""
    is_apart = not find_files(KEY, folder, VAE_FILE) and find_files(KEY, folder, "vae/config.json")
    return folder if is_apart else f"{folder}/{VAE_FILE}"


def read_architecture(model: UnifiedModel, location: str) -> Architecture:
    folder = str(Path(location).parent) if Path(location).is_file() else location
    configs = model.init_config or folder
    language, vision = _read_configs(model, configs)
    with headers_only():
        stored = {name: each.shape for name, each in open_release(location, model.init_ema).items()}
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
    architecture = Architecture(
        language,
        vision,
        experts,
        qk_norm=f"{_LAYER}self_attn.q_norm.weight" in stored,
        vit_grid=grid_of("vit_pos_embed.pos_embed") or learned_grid or VIT_GRID,
        vit_rope=learned_grid is None,
        latent_grid=grid_of("latent_pos_embed.pos_embed") or model.latents.grid,
        latent_patch=model.latents.patch_size or LATENT_PATCH,
        interpolate_positions=False,
        vae=_vae_location(configs),
        reg_width=stored[_REG][0] if _REG in stored else 0,
    )
    facts = described.architecture if (described := read_description(KEY, configs)) else {}
    return replace(architecture, **{name: facts[name] for name in DESCRIBED if name in facts})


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


def _check_rank_files(key: str, location: str, files: Sequence[str]) -> None:
    totals = {int(total) for file in files for total in re.findall(r"-of-([0-9]+)\.", file)}
    if totals != {len(files)}:
        raise UserError(
            f"{key}: {location} has {len(files)} files such as {files[0]}, which are not one "
            "complete set. Copy every rank's file, and no others."
        )


def _joined(files: Sequence[Weights]) -> dict[str, LazyTensor]:
    """In a MODUS training checkpoint each FSDP rank saved its own slices, and `files` are in rank
    order. A tensor that only one of them has is complete."""
    names = dict.fromkeys(name for file in files for name in file)
    return {name: _join([file[name] for file in files if name in file]) for name in names}


def _join(parts: Sequence[LazyTensor]) -> LazyTensor:
    first = parts[0]
    # A rank gets no rows of a tensor that has fewer rows than there are ranks.
    filled = [part for part in parts if all(part.shape)] or [first]
    if len(filled) == 1 or _is_replicated(parts):
        return filled[0]
    if all(part.shape[1:] == first.shape[1:] for part in filled):
        return LazyTensor.stack_rows(filled)
    shape = (first.shape[0], sum(part.shape[1] for part in filled), *first.shape[2:])
    return LazyTensor.of(shape, lambda: torch.cat([part.read() for part in filled], dim=1))


def _is_replicated(parts: Sequence[LazyTensor]) -> bool:
    """FSDP slices every parameter, so equal parts of a constant, such as a new norm, are slices."""
    if len({part.shape for part in parts}) > 1:
        return False
    first, *others = (part.chunks[0].load() for part in parts)
    if not first.ndim:
        return True
    if first.is_meta or not all(torch.equal(first, other) for other in others):
        return False
    return bool(first.min() < first.max())
