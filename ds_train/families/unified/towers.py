"""Fills a unified model from a plain language model and a SigLIP, tensor by tensor."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.checkpoint.weights import LazyTensor, Weights, open_model_weights, renamed
from ds_train.families.backbones import open_siglip
from ds_train.families.unified.model.experts import GEN

Shapes = Mapping[str, tuple[int, ...]]

_FROM_LLADA = {
    r"transformer\.wte": "embed_tokens",
    r"transformer\.ln_f": "norm",
    r"model\.transformer\.ff_out": "lm_head",
    r"transformer\.blocks(\.\d+)\.([qkv]_proj)": r"layers\1.self_attn.\2",
    r"transformer\.blocks(\.\d+)\.attn_out": r"layers\1.self_attn.o_proj",
    r"transformer\.blocks(\.\d+)\.attn_norm": r"layers\1.input_layernorm",
    r"transformer\.blocks(\.\d+)\.ff_norm": r"layers\1.post_attention_layernorm",
    r"transformer\.blocks(\.\d+)\.ff_proj": r"layers\1.mlp.gate_proj",
    r"transformer\.blocks(\.\d+)\.up_proj": r"layers\1.mlp.up_proj",
    r"transformer\.blocks(\.\d+)\.ff_out": r"layers\1.mlp.down_proj",
}
_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def language_weights(location: str, shapes: Shapes, added: range, copy_expert: bool) -> Weights:
    """`shapes` are those of the unified language model, whose head is never tied."""
    names = _FROM_LLADA | {r"^(?!model\.|lm_head\.)": "model."}
    weights = renamed(open_model_weights("model.language.path", location), names)
    for name, other in ((_EMBEDDINGS, _HEAD), (_HEAD, _EMBEDDINGS)):
        if stored := weights.get(name) or weights.get(other):
            weights[name] = with_mean_rows(stored, shapes[name][0], added)
    filled = {}
    for name, shape in shapes.items():
        own = name.replace(GEN, "")
        is_new_norm = own not in weights and own.endswith(("q_norm.weight", "k_norm.weight"))
        if is_new_norm or (name != own and not copy_expert):
            filled[name] = LazyTensor((0, *shape[1:]), [])  # rows that are lacking start at random
        elif own in weights:
            filled[name] = weights[own]
    return filled


def with_mean_rows(table: LazyTensor, rows: int, added: range = range(0)) -> LazyTensor:
    """A new token with the mean row gets a middling logit, where a random row's may be the top.

    Tokens that were `added` to the tokenizer may lie in rows that only padded the table.
    """
    stored, width = table.shape
    trained = min(added.start, stored) if added else stored
    spare = max(stored - added.stop, 0) if added else 0
    if (count := rows - trained - spare) <= 0:
        return table
    first, _, last = table.split_rows([trained, stored - trained - spare, spare])
    means = LazyTensor.of((count, width), lambda: first.read().mean(dim=0).expand(count, -1))
    return LazyTensor.stack_rows([first, means, last])


def vit_weights(location: str, grid: int) -> Weights:
    weights = renamed(open_siglip(location), {r"^layers": "encoder.layers"})
    kernel = weights.get(name := "embeddings.patch_embedding.weight")
    if kernel and len(kernel.shape) == 4:
        shape = (kernel.shape[0], math.prod(kernel.shape[1:]))
        weights[name] = LazyTensor.of(shape, lambda: kernel.read().permute(0, 2, 3, 1))
    table = weights.get(name := "embeddings.position_embedding.weight")
    if table and table.shape[0] != grid**2:
        weights[name] = LazyTensor.of((grid**2, table.shape[1]), lambda: _resized(table, grid))
    return weights


def _resized(table: LazyTensor, grid: int) -> Tensor:
    side = math.isqrt(table.shape[0])
    planes = table.read().T.reshape(1, -1, side, side)
    return torch.flatten(F.interpolate(planes, (grid, grid), mode="bicubic")[0], 1).T
