"""SigLIP at native resolution: the patches of all images in one row, each seeing its own."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.siglip.modeling_siglip import SiglipMLP

from ds_train.families.unified.model.architecture import Architecture
from ds_train.families.unified.model.experts import rotate_halves
from ds_train.nn.attention.packed import packed_attention
from ds_train.nn.attention.patterns import Segments
from ds_train.nn.decoder import Config
from ds_train.nn.rows import Embedding

ROPE_THETA = 10_000.0
Rotation = tuple[Tensor, Tensor] | None  # cosines and sines, each [patches, 1, 2, head size / 2]


class Patches(NamedTuple):
    pixels: Tensor  # [patches, features]: bytes in a batch, and in [-1, 1] once prepared
    places: Tensor  # [patches]: rows of the position tables
    images: Segments


class VitLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.layer_norm1, self.layer_norm2 = (
            nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2)
        )
        self.self_attn = nn.ModuleDict(
            {f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")}
        )
        self.mlp = SiglipMLP(config)

    def forward(self, hidden: Tensor, images: Segments, rotation: Rotation) -> Tensor:
        normed, heads = self.layer_norm1(hidden), (self.heads, hidden.shape[1] // self.heads)
        q, k, v = (self.self_attn[f"{name}_proj"](normed).unflatten(1, heads) for name in "qkv")
        if rotation:
            halves = (2, heads[1] // 2)  # the first turns by the row, and the second by the column
            q, k = (rotate_halves(x.unflatten(2, halves), *rotation).flatten(2) for x in (q, k))
        hidden = hidden + self.self_attn["out_proj"](packed_attention(q, k, v, images).flatten(1))
        return hidden + self.mlp(self.layer_norm2(hidden))


class Vit(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        config, self.grid = architecture.vision, architecture.vit_grid
        self.head_dim = config.hidden_size // config.num_attention_heads
        self.embeddings = nn.ModuleDict(
            {"patch_embedding": nn.Linear(3 * config.patch_size**2, config.hidden_size)}
        )
        if not architecture.vit_rope:
            self.embeddings["position_embedding"] = Embedding(self.grid**2, config.hidden_size)
        layers = nn.ModuleList(VitLayer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, patches: Patches) -> Tensor:
        hidden, rotation = self.embeddings["patch_embedding"](patches.pixels), None
        if "position_embedding" in self.embeddings:
            hidden = hidden + self.embeddings["position_embedding"](patches.places)
        else:
            rotation = self._rotation(patches.places, hidden.dtype)
        for layer in self.encoder["layers"].children():
            hidden = layer(hidden, patches.images, rotation)
        return self.post_layernorm(hidden)

    def _rotation(self, places: Tensor, dtype: torch.dtype) -> Rotation:
        count = self.head_dim // 4
        frequencies = ROPE_THETA ** -(torch.arange(count, device=places.device) / count)
        rows_and_columns = torch.stack([places // self.grid, places % self.grid], dim=1)
        angles = (rows_and_columns[:, None, :, None] * frequencies).repeat(1, 1, 1, 2)
        return angles.cos().to(dtype), angles.sin().to(dtype)


def vit_flops(architecture: Architecture, patches: float, visible_pairs: float) -> float:
    """Forward and backward."""
    config = architecture.vision
    width = config.hidden_size
    per_layer = 6 * width * (4 * width + 2 * config.intermediate_size) * patches
    return config.num_hidden_layers * (per_layer + 12 * width * visible_pairs)
