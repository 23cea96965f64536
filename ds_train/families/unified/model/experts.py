"""The Mixture-of-Transformers: two experts, each with its own tokens, that share one attention.

A pack's rows lie grouped by expert from the first layer to the last, so each projection takes a
plain slice. Only attention sees them in the order of their samples.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

from ds_train.families.unified.model.architecture import Architecture
from ds_train.nn.decoder import Attend, DecoderShape
from ds_train.nn.layers import RMSNorm
from ds_train.nn.rows import Embedding, Permutation

GEN = "_moe_gen"  # ends the name of a module's twin in the generation expert


class Routing(NamedTuple):
    """What a layer needs to know about the rows that it is given."""

    sizes: tuple[int, int]
    """The understanding expert's rows, and the generation expert's after them."""
    to_attention: Permutation
    rotation: tuple[Tensor, Tensor]
    """Cosines and sines in attention's order, each [tokens, 1, head size]."""
    attend: Attend
    cuts_understanding: bool
    """Whether the understanding expert's rows pass on no gradient."""

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        understanding, generation = rows.split(list(self.sizes))
        return understanding.detach() if self.cuts_understanding else understanding, generation


class Twinned(nn.Module):
    """Holds modules of which the generation expert may have its own copies."""

    def add(self, name: str, build: Callable[[], nn.Module], has_twin: bool) -> None:
        for suffix in ("", GEN) if has_twin else ("",):
            self.add_module(name + suffix, build())

    def each(self, name: str, groups: Sequence[Tensor]) -> list[Tensor]:
        """An expert without tokens is still called, so that its weights get their gradients."""
        shared = getattr(self, name)
        return [shared(groups[0]), getattr(self, name + GEN, shared)(groups[1])]


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * cos, torch.cat([-second, first], dim=-1), sin)


class Attention(Twinned):
    def __init__(self, architecture: Architecture, head_dim: int, has_twins: bool) -> None:
        super().__init__()
        config = architecture.language
        self.heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self.head_dim = head_dim
        has_bias = getattr(config, "attention_bias", False)
        has_qkv_bias = has_bias or config.model_type == "qwen2"
        for letter, heads in zip("qkv", self.heads, strict=True):
            sizes = (config.hidden_size, heads * head_dim)
            self.add(f"{letter}_proj", partial(nn.Linear, *sizes, has_qkv_bias), has_twins)
        sizes = (self.heads[0] * head_dim, config.hidden_size)
        self.add("o_proj", partial(nn.Linear, *sizes, has_bias), has_twins)
        norm = RMSNorm if architecture.qk_norm else nn.Identity
        for name in ("q_norm", "k_norm"):
            self.add(name, partial(norm, head_dim, config.rms_norm_eps), has_twins)

    def forward(self, groups: Sequence[Tensor], routing: Routing, layer: int) -> list[Tensor]:
        query, key, value = (
            [rows.unflatten(1, (heads, self.head_dim)) for rows in self.each(f"{n}_proj", groups)]
            for n, heads in zip("qkv", self.heads, strict=True)
        )
        q, k, v = (
            routing.to_attention.apply(torch.cat(rows))  # [tokens, heads, head size]
            for rows in (self.each("q_norm", query), self.each("k_norm", key), value)
        )
        q, k = (rotate_halves(rows, *routing.rotation) for rows in (q, k))
        mixed = routing.to_attention.undo(routing.attend(layer, q, k, v).flatten(1))
        return self.each("o_proj", routing.split(mixed))


class Layer(Twinned):
    def __init__(self, architecture: Architecture, head_dim: int, number: int) -> None:
        super().__init__()
        config, experts = architecture.language, architecture.experts
        self.number = number
        self.self_attn = Attention(architecture, head_dim, has_twins=experts == "mot")
        self.add("mlp", partial(Qwen2MLP, config), has_twin=experts != "dense")
        norm = partial(RMSNorm, config.hidden_size, config.rms_norm_eps)
        for name in ("input_layernorm", "post_attention_layernorm"):
            self.add(name, norm, has_twin=experts == "mot")

    def forward(self, hidden: Tensor, routing: Routing) -> Tensor:
        groups = routing.split(hidden)
        attended = self.self_attn(self.each("input_layernorm", groups), routing, self.number)
        summed = list(map(torch.add, groups, attended))
        fed = self.each("mlp", self.each("post_attention_layernorm", summed))
        return torch.cat(list(map(torch.add, summed, fed)))


class Trunk(Twinned):
    def __init__(self, architecture: Architecture, shape: DecoderShape) -> None:
        super().__init__()
        config = architecture.language
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            Layer(architecture, shape.head_dim, n) for n in range(config.num_hidden_layers)
        )
        norm = partial(RMSNorm, config.hidden_size, config.rms_norm_eps)
        self.add("norm", norm, has_twin=architecture.experts != "dense")


class LanguageModel(nn.Module):
    def __init__(self, architecture: Architecture, shape: DecoderShape, head: nn.Module) -> None:
        super().__init__()
        self.model = Trunk(architecture, shape)
        self.lm_head = head

    def forward(
        self, hidden: Tensor, routing: Routing, tapped_layer: int | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each expert's final states, and the generation expert's after the tapped layer."""
        tapped = None
        for number, layer in enumerate(self.model.layers, start=1):
            hidden = layer(hidden, routing)
            if number == tapped_layer:
                tapped = hidden[routing.sizes[0] :]
        understanding, generation = self.model.each("norm", routing.split(hidden))
        return understanding, generation, tapped
