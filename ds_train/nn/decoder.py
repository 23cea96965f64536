"""A language model made of transformers' layers, with packed attention and a chunked loss."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ds_train.nn.attention.packed import packed_attention
from ds_train.nn.attention.patterns import Segments, Visibility
from ds_train.nn.cross_entropy import Head, Scores
from ds_train.nn.experts import RoutedExperts
from ds_train.nn.layers import run_layers
from ds_train.nn.rows import Embedding

Config = Any  # one of transformers' model configs
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Takes the place of a pack's own attention. It gets the layer, the queries, keys and values."""

# Model types that are nothing but embeddings, these layers, a norm and a head: their classes' stem.
DENSE_TYPES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "olmo2": "Olmo2",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "smollm3": "SmolLM3",
}
_TYPES = DENSE_TYPES | {"glm4_moe": "Glm4Moe"}


class Pack(NamedTuple):
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    pattern: Segments | Visibility | Attend
    rows: Tensor
    """[outputs]: the tokens whose outputs are wanted. No others reach the head."""
    targets: Tensor | None = None
    """[outputs]. With None, the model returns logits instead of scores."""


def joined(arrays: Sequence[np.ndarray]) -> Tensor:
    """Any number of arrays of indices, even none, as one tensor."""
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *arrays]))


class DecoderShape:
    """Made before the model, inside which ZeRO would round the frequencies to its precision."""

    def __init__(self, config: Config) -> None:
        self.config = config
        config._attn_implementation = "ds_train"
        heads = config.num_attention_heads
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        rope = config.rope_parameters
        if rope["rope_type"] == "default":
            size = int(self.head_dim * rope.get("partial_rotary_factor", 1.0))
            self.frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
            self.rope_gain = 1.0
        else:
            self.frequencies, self.rope_gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)

        width, layers = config.hidden_size, config.num_hidden_layers
        attention = 2 * width * self.head_dim * (heads + config.num_key_value_heads)
        dense = min(getattr(config, "first_k_dense_replace", layers), layers)
        active = layers * attention + dense * 3 * width * config.intermediate_size
        if dense < layers:
            experts = config.num_experts_per_tok + config.n_shared_experts
            active += (layers - dense) * 3 * width * experts * config.moe_intermediate_size
        self._flops = 6 * active, 12 * layers * heads * self.head_dim, 6 * width * config.vocab_size

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """[tokens] -> the cosines and the sines, each [tokens, dim]."""
        self.frequencies = self.frequencies.to(positions.device)
        angles = (positions[:, None] * self.frequencies).repeat(1, 2)
        return (angles.cos() * self.rope_gain).to(dtype), (angles.sin() * self.rope_gain).to(dtype)

    def flops(self, tokens: float, visible_pairs: float, outputs: float) -> float:
        """Forward and backward."""
        per_token, per_pair, per_output = self._flops
        return per_token * tokens + per_pair * visible_pairs + per_output * outputs


class Decoder(nn.Module):
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        config, self.shape = shape.config, shape
        kind = config.model_type
        library = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        layer, norm = (getattr(library, _TYPES[kind] + end) for end in ("DecoderLayer", "RMSNorm"))
        # No padding index: the end token often doubles as one, and its row must learn too.
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layer(config, n) for n in range(config.num_hidden_layers))
        for module in list(self.layers.modules()):
            if hasattr(module, "experts"):
                module.experts = RoutedExperts(module.experts)
        self.norm = norm(config.hidden_size, eps=config.rms_norm_eps)
        self.lm_head = Head(config.hidden_size, config.vocab_size)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        for buffer in self.buffers():  # ZeRO builds in bf16, too coarse for the routers' biases
            buffer.data = buffer.data.float()

    def forward(
        self,
        pack: Pack,
        inserted: tuple[Tensor, Tensor] | None = None,
        with_entropy: bool = False,
        added: tuple[Tensor, Tensor] | None = None,
    ) -> Scores | Tensor:
        """`inserted` gives rows of the pack, and embeddings that take the place of their own.
        `added` gives rows, and what is added to theirs."""
        hidden = self.embed_tokens(pack.ids)
        if inserted is not None:
            hidden = hidden.index_copy(0, *inserted)
        if added is not None:
            hidden = hidden.index_add(0, added[0], added[1].to(hidden.dtype))
        # An empty pack has one position, for the row that stands in for it.
        positions = pack.positions if len(pack.positions) else F.pad(pack.positions, (0, 1))
        rotation = tuple(part[None] for part in self.shape.rotation(positions, hidden.dtype))
        hidden = run_layers(
            self.layers, hidden[None], position_embeddings=rotation, pattern=pack.pattern
        )
        return self.lm_head(self.norm(hidden[0, pack.rows]), pack.targets, with_entropy)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, pattern: Any, **_: Any
) -> tuple[Tensor, None]:
    """What the layers call: [1, heads, tokens, dim] -> [1, tokens, heads, dim]."""
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if callable(pattern):
        return pattern(module.layer_idx, query, key, value)[None], None
    return packed_attention(query, key, value, pattern)[None], None


AttentionInterface.register("ds_train", _attention)
