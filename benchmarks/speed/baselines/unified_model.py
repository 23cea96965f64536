"""BAGEL's network in its published arrangement, from transformers' Qwen2 and SigLIP parts.

No library has the whole. Tokens lie in reading order, so each of an expert's modules gathers its
rows and scatters its result. Attention runs sample by sample, under a dense mask.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

# From the checkpoints' names to those of this file.
NAMES = {
    r"^language_model\.(model\.)?": "",
    r"^(layers\.\d+)\.self_attn": r"\1",
    r"^((layers\.\d+\.)?(\w+_proj|\w*norm|mlp))\.": r"\1.understanding.",
    r"_moe_gen": ".generation",
    r"^vit_model\.vision_model\.(embeddings\.|encoder\.)?": "vit.",
    r"^connector\.fc1": "connector.0",
    r"^connector\.fc2": "connector.2",
    r"^time_embedder\.mlp": "time_embedder",
    r"\.pos_embed$": ".weight",
}


class Layout(NamedTuple):
    understanding: Tensor  # the rows of each expert
    generation: Tensor
    rotation: tuple[Tensor, Tensor]
    masks: list[Tensor]  # of each sample: [length, length], additive


class Experts(nn.Module):
    def __init__(self, build: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.understanding, self.generation = build(), build()

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        read = self.understanding(x[layout.understanding])
        result = read.new_zeros(len(x), *read.shape[1:])
        result[layout.understanding] = read
        result[layout.generation] = self.generation(x[layout.generation])
        return result


class Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.head_dim = width // config.num_attention_heads
        kv_width = config.num_key_value_heads * self.head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            Experts(partial(nn.Linear, width, size)) for size in (width, kv_width, kv_width)
        )
        self.o_proj = Experts(partial(nn.Linear, width, width, bias=False))
        self.q_norm, self.k_norm, self.input_layernorm, self.post_attention_layernorm = (
            Experts(partial(qwen2.Qwen2RMSNorm, size, eps))
            for size in (self.head_dim, self.head_dim, width, width)
        )
        self.mlp = Experts(partial(qwen2.Qwen2MLP, config))

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        normed = self.input_layernorm(x, layout)
        q, k, v = (
            projection(normed, layout).unflatten(1, (-1, self.head_dim))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = self.q_norm(q, layout), self.k_norm(k, layout)
        q, k = qwen2.apply_rotary_pos_emb(q, k, *layout.rotation)
        # CUDA has no fused kernel for a mask together with shared key heads.
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
        mixed = attend_each(q, k, v, [len(mask) for mask in layout.masks], layout.masks)
        x = x + self.o_proj(mixed, layout)
        return x + self.mlp(self.post_attention_layernorm(x, layout), layout)


def attend_each(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], masks: list[Any]) -> Tensor:
    """[tokens, heads, dim] -> [tokens, width]."""
    samples = zip(
        *(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)), masks, strict=True
    )
    outputs = [F.scaled_dot_product_attention(*sample).squeeze(0) for sample in samples]
    return torch.cat([output.transpose(0, 1) for output in outputs]).flatten(1)


class Vit(nn.Module):
    """All images' patches go through the layers together, and attend without a mask."""

    def __init__(self, config: Any, grid: int) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.patch_embedding = nn.Linear(3 * config.patch_size**2, width)
        self.position_embedding = nn.Embedding(grid**2, width)
        count = config.num_hidden_layers
        self.layers = nn.ModuleList(SiglipEncoderLayer(config) for _ in range(count))
        self.post_layernorm = nn.LayerNorm(width, config.layer_norm_eps)

    def forward(self, patches: Tensor, places: Tensor, lengths: list[int]) -> Tensor:
        x = self.patch_embedding(patches) + self.position_embedding(places)
        for layer in self.layers:
            normed, attention = layer.layer_norm1(x), layer.self_attn
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            q, k, v = (each(normed).unflatten(1, (self.heads, -1)) for each in projections)
            x = x + attention.out_proj(attend_each(q, k, v, lengths, [None] * len(lengths)))
            x = x + layer.mlp(layer.layer_norm2(x))
        return self.post_layernorm(x)


class Bagel(nn.Module):
    def __init__(self, architecture: Any, latent_width: int) -> None:
        super().__init__()
        config, vision = architecture.language, architecture.vision
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.rotary = qwen2.Qwen2RotaryEmbedding(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = Experts(partial(qwen2.Qwen2RMSNorm, width, config.rms_norm_eps))
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        self.vit = Vit(vision, architecture.vit_grid)
        self.connector = nn.Sequential(
            nn.Linear(vision.hidden_size, width), nn.GELU("tanh"), nn.Linear(width, width)
        )
        self.vae2llm, self.llm2vae = nn.Linear(latent_width, width), nn.Linear(width, latent_width)
        self.time_embedder = nn.Sequential(
            nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.vit_pos_embed, self.latent_pos_embed = (
            nn.Embedding(grid**2, width).requires_grad_(False)
            for grid in (architecture.vit_grid, architecture.latent_grid)
        )

    def embed_patches(self, patches: Tensor, places: Tensor, lengths: list[int]) -> Tensor:
        return self.connector(self.vit(patches, places, lengths)) + self.vit_pos_embed(places)

    def embed_latents(self, latents: Tensor, places: Tensor, t: Tensor) -> Tensor:
        """Of one image."""
        angles = t * 10_000 ** -(torch.arange(128, device=t.device) / 128)
        time = self.time_embedder(torch.cat([angles.cos(), angles.sin()]).to(latents.dtype))
        return self.vae2llm(latents) + time + self.latent_pos_embed(places)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        for layer in self.layers:
            x = layer(x, layout)
        return self.norm(x, layout)
