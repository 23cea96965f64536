"""Opens published LLaDA2 weights, with their experts one by one or stacked."""

from ds_train.checkpoint.weights import LazyTensor, open_model_weights, renamed
from ds_train.families.backbones import untied
from ds_train.nn.decoder import DENSE_TYPES, Config

_NAMES = {
    r"^model\.": "",
    r"^word_embeddings": "embed_tokens",
    r"\.attention\.dense": ".self_attn.o_proj",
    r"\.attention\.([qk])(uery|ey)_layernorm": r".self_attn.\1_norm",
    r"\.expert_bias": ".e_score_correction_bias",
}


def open_published(location: str, config: Config) -> dict[str, LazyTensor]:
    """Tensors that do not fit the config are left as they are, for the engine to name."""
    weights = renamed(open_model_weights("model.init_from", location), _NAMES)
    if config.model_type in DENSE_TYPES:
        return untied(weights, config)
    heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    sizes = [count * config.head_dim for count in heads]
    for number in range(config.num_hidden_layers):
        name = f"layers.{number}.attention.query_key_value.weight"
        if name in weights and weights[name].shape[0] == sum(sizes):
            for letter, part in zip("qkv", weights.pop(name).split_rows(sizes), strict=True):
                weights[f"layers.{number}.self_attn.{letter}_proj.weight"] = part
        _fuse_experts(weights, f"layers.{number}.mlp.experts", config.n_routed_experts)
    return untied(weights, config)


def _fuse_experts(weights: dict[str, LazyTensor], prefix: str, count: int) -> None:
    """Into `gate_up_proj` [experts, 2 * hidden, width] and `down_proj` [experts, width, hidden]."""
    for kind in ("gate", "up", "down"):
        if stacked := weights.pop(f"{prefix}.{kind}_proj", None):
            for number, expert in enumerate(stacked.split_rows([1] * stacked.shape[0])):
                weights[f"{prefix}.{number}.{kind}_proj.weight"] = expert.reshaped(
                    *expert.shape[1:]
                )
    for fused, kinds in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        names = [f"{prefix}.{n}.{kind}_proj.weight" for n in range(count) for kind in kinds]
        if all(name in weights for name in names):
            rows = LazyTensor.stack_rows([weights.pop(name) for name in names])
            weights[f"{prefix}.{fused}"] = rows.reshaped(
                count, rows.shape[0] // count, rows.shape[1]
            )
