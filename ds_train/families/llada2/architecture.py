"""What defines a LLaDA2: its decoder's config, and a tokenizer with a mask token.

The mixture of experts is transformers' `glm4_moe`, which computes the same function.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ds_train.checkpoint.description import read_description
from ds_train.checkpoint.pretrained import read_config
from ds_train.data.records.tokenizers import Tokenizer, add_tokens, open_tokenizer, use_chatml
from ds_train.errors import UserError
from ds_train.families.backbones import config_of, dense_config, values_of
from ds_train.families.config_keys import KnownKeys
from ds_train.families.llada2.recipe import Llada2Model, Llada2Recipe, Sizes
from ds_train.nn.decoder import Config
from ds_train.recipe.family_schema import BUILTIN_TOKENIZER

_KEY = "model.init_from"
_PUBLISHED_SETTINGS = {
    "num_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "rope_theta": 600_000,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 16_384,
    "tie_word_embeddings": False,
}
_SIZE_KEYS = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "dense_layers": "first_k_dense_replace",
    "expert_width": "moe_intermediate_size",
    "experts": "num_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_groups": "n_group",
    "groups_per_token": "topk_group",
    "vocabulary": "vocab_size",
}
_COMPUTED = {
    "hidden_act": "silu",
    "norm_topk_prob": True,
    "score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "use_bias": False,
    "use_qkv_bias": False,
}
_KNOWN = KnownKeys(
    {*_SIZE_KEYS.values(), *_PUBLISHED_SETTINGS}
    # The published code reads none of these, or only to choose what it returns.
    | {"rotary_dim", "router_dtype", "use_qk_norm", "sliding_window", "max_window_layers"}
    | {"output_router_logits"},
    fixed=_COMPUTED
    | dict.fromkeys(("norm_head", "norm_softmax", "use_sliding_window"), False)
    | {"use_rmsnorm": True, "using_split_qkv_in_self_attention": False}
    | {"rope_scaling": None, "rope_type": "default"},
)


def describe(model: Llada2Model) -> tuple[Config, Tokenizer]:
    if model.init_from:
        key, location = _KEY, model.init_from
        config = read_published_config(location, model.ignore_config_keys)
    elif model.backbone:
        key, location = "model.backbone", model.backbone
        config = dense_config(key, location, ignored_keys=model.ignore_config_keys)
    else:
        key, location, config = "model.tokenizer", BUILTIN_TOKENIZER, config_of_sizes(model.sizes())
    tokenizer = open_tokenizer(
        "model.tokenizer" if model.tokenizer else key, model.tokenizer or location
    )
    if tokenizer.eos_token is None:
        raise UserError("model.tokenizer: the tokenizer has no end token. Name one that has.")
    if not tokenizer.chat_template:
        use_chatml(tokenizer)
    mask = model.mask_token or tokenizer.mask_token or "<|mask|>"
    add_tokens(tokenizer, [mask])
    tokenizer.mask_token = mask
    if model.init_from and len(tokenizer) > config.vocab_size:
        raise UserError(
            f"model.tokenizer has {len(tokenizer):,} tokens with the mask, but {model.init_from} "
            f"has rows for {config.vocab_size:,}. Name the tokenizer that it was trained with."
        )
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    return config, tokenizer


def config_of_sizes(sizes: Sizes) -> Config:
    return _moe_config({key: getattr(sizes, name) for name, key in _SIZE_KEYS.items()})


def read_published_config(location: str, ignored_keys: Collection[str] = ()) -> Config:
    stored = read_config(_KEY, location)
    if not Llada2Recipe.opens(stored):
        return _config_of_export(location, stored, ignored_keys)
    stored |= stored.pop("rope_parameters", None) or {}  # as transformers 5 saves them
    _KNOWN.check(_KEY, f"the config.json of {location}", stored, ignored_keys)
    if missing := [key for key in _SIZE_KEYS.values() if key not in stored]:
        raise UserError(f"{_KEY}: the config of {location} lacks '{missing[0]}'.")
    return _moe_config(stored)


def _config_of_export(location: str, stored: dict[str, Any], ignored: Collection[str]) -> Config:
    """Only its description tells it from a causal model with the same layers."""
    description = read_description(_KEY, location)
    if not (description and description.recipe.get("family") == "llada2"):
        raise UserError(
            f"{_KEY}: {location} is not a LLaDA2 checkpoint. A dense model goes in model.backbone."
        )
    if stored.get("model_type") == "glm4_moe":
        return config_of(stored)
    return dense_config(_KEY, location, stored, ignored)


def published_values(config: Config) -> dict[str, Any]:
    """The config.json that the published code reads."""
    own = values_of(config) | config.rope_parameters
    own |= {"num_experts": config.n_routed_experts, "num_shared_experts": config.n_shared_experts}
    code = "modeling_llada2_moe.LLaDA2Moe"
    return {key: own[key] for key in (*_SIZE_KEYS.values(), *_PUBLISHED_SETTINGS)} | {
        "model_type": "llada2_moe",
        "architectures": ["LLaDA2MoeModelLM"],
        "auto_map": {
            "AutoConfig": "configuration_llada2_moe.LLaDA2MoeConfig",
            "AutoModel": f"{code}Model",
            "AutoModelForCausalLM": f"{code}ModelLM",
        },
        "rotary_dim": int(config.head_dim * own["partial_rotary_factor"]),
        "router_dtype": "fp32",
        "attention_dropout": 0.0,  # its config class would take 0.1
        **_COMPUTED,
    }


def _moe_config(published: Mapping[str, Any]) -> Config:
    """From the keys of a published config.json."""
    keys = [*_SIZE_KEYS.values(), *_PUBLISHED_SETTINGS]
    values = {key: (_PUBLISHED_SETTINGS | dict(published))[key] for key in keys}
    rope = {key: values.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    values["n_routed_experts"] = values.pop("num_experts")
    values["n_shared_experts"] = values.pop("num_shared_experts")
    values |= {"model_type": "glm4_moe", "use_qk_norm": True, "norm_topk_prob": True}
    return config_of(values | {"rope_parameters": rope | {"rope_type": "default"}})
