"""Opens published nanoVLM and SmolVLM checkpoints."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ds_train.checkpoint.pretrained import find_files, loading, read_config
from ds_train.checkpoint.weights import LazyTensor, open_model_weights, renamed
from ds_train.data.records.tokenizers import CHATML, Tokenizer, add_tokens, open_tokenizer
from ds_train.errors import UserError
from ds_train.families.backbones import config_of, dense_config, untied, vision_config
from ds_train.families.config_keys import KnownKeys
from ds_train.families.nanovlm.architecture import (
    GLOBAL_VIEW,
    GRID_TOKENS,
    PLACEHOLDER,
    Architecture,
)
from ds_train.families.nanovlm.recipe import NanoVlmRecipe

_KEY = "model.init_from"
# What nanoVLM's config calls the keys of transformers' own.
VISION_KEYS = {
    "hidden_size": "vit_hidden_dim",
    "intermediate_size": "vit_inter_dim",
    "patch_size": "vit_patch_size",
    "image_size": "vit_img_size",
    "num_attention_heads": "vit_n_heads",
    "num_hidden_layers": "vit_n_blocks",
    "layer_norm_eps": "vit_ln_eps",
}
LANGUAGE_KEYS = {
    "hidden_size": "lm_hidden_dim",
    "intermediate_size": "lm_inter_dim",
    "rms_norm_eps": "lm_rms_eps",
    "max_position_embeddings": "lm_max_position_embeddings",
    "vocab_size": "lm_vocab_size",
    "num_attention_heads": "lm_n_heads",
    "num_key_value_heads": "lm_n_kv_heads",
    "num_hidden_layers": "lm_n_blocks",
    "tie_word_embeddings": "lm_tie_weights",
}
_KNOWN = KnownKeys(
    {*VISION_KEYS.values(), *LANGUAGE_KEYS.values(), "lm_re_base"}
    | {"mp_pixel_shuffle_factor", "mp_image_token_length", "max_img_size", "resize_to_max_side_len"}
    | {"lm_tokenizer", "lm_chat_template", "vlm_extra_tokens", "extra_token_amount"}
    | {"vit_model_type", "lm_model_type", "lm_base_vocab_size", "lm_max_length", "lm_eos_token_id"}
    | {"vlm_load_backbone_weights", "vlm_checkpoint_path", "hf_repo_name"},
    fixed={"vit_cls_flag": False, "lm_attn_scaling": 1, "lm_use_tokens": False},
)
PROCESSOR_FILE = Path(__file__).with_name("processing_nanovlm.py")
# Put before a tokenizer's template, it joins the lists of parts that processors are given.
JOINING_PARTS = (
    "{%- set joined = namespace(messages=[]) -%}{%- for message in messages -%}"
    "{%- set content -%}{%- if message.content is string -%}{{ message.content }}{%- else -%}"
    "{%- for part in message.content -%}{{ part.text if part.type == 'text' else '<image>' }}"
    "{%- endfor -%}{%- endif -%}{%- endset -%}"
    "{%- set joined.messages = joined.messages + [{'role': message.role, 'content': content}] -%}"
    "{%- endfor -%}{%- set messages = joined.messages %}"
)
_FROM_NANOVLM = {
    r"^vision_encoder\.patch_embedding\.conv": "vision.embeddings.patch_embedding",
    r"^vision_encoder\.patch_embedding\.(position_embedding)": r"vision.embeddings.\1.weight",
    r"^vision_encoder\.layer_norm": "vision.post_layernorm",
    r"^vision_encoder\.blocks(\.\d+)\.ln": r"vision.layers\1.layer_norm",
    r"^vision_encoder\.blocks": "vision.layers",
    r"^MP\.proj": "projector",
    r"^decoder\.token_embedding": "language.embed_tokens",
    r"^decoder\.head": "language.lm_head",
    r"^(decoder\..*)\.out_proj": r"\1.o_proj",
    r"^(decoder\..*)\.norm1": r"\1.input_layernorm",
    r"^(decoder\..*)\.norm2": r"\1.post_attention_layernorm",
    r"^decoder\.blocks": "language.layers",
    r"^decoder\.norm": "language.norm",
    r"\.attn\.": ".self_attn.",
}
_FROM_SMOLVLM = {
    r"^model\.vision_model(\.encoder)?": "vision",
    r"^model\.connector\.modality_projection\.proj": "projector",
    r"^model\.text_model": "language",
    r"^lm_head": "language.lm_head",
}


def read_architecture(location: str, ignored_keys: Collection[str] = ()) -> Architecture:
    config = read_config(_KEY, location)
    if not NanoVlmRecipe.opens(config):
        raise UserError(
            f"{_KEY}: {location} is not a nanoVLM or SmolVLM checkpoint. A pretrained tower goes "
            "in model.vision.path or model.language.path."
        )
    if "vit_hidden_dim" in config and "max_img_size" not in config:
        raise UserError(
            f"{_KEY}: {location} is from before nanoVLM tiled its images, as the 222M and the 450M "
            "are, and nanoVLM's own code no longer runs it. Name a later one, such as "
            "lusxvr/nanoVLM-230M-8k."
        )
    try:
        if "vit_hidden_dim" not in config:
            return _idefics3(location, config)
        _KNOWN.check(_KEY, f"the config.json of {location}", config, ignored_keys)
        return _nanovlm(location, config)
    except KeyError as error:
        raise UserError(f"{_KEY}: a config of {location} lacks {error}.") from None


def read_tokenizer(location: str, chosen: str | None, architecture: Architecture) -> Tokenizer:
    """`chosen` is the recipe's. A nanoVLM checkpoint may only name its tokenizer."""
    config = read_config(_KEY, location)
    if architecture.format == "smolvlm":
        tokenizer = open_tokenizer("model.tokenizer" if chosen else _KEY, chosen or location)
        if not tokenizer.chat_template:  # then it is kept for the processor alone
            template = read_config(_KEY, location, "chat_template.json")
            tokenizer.chat_template = template["chat_template"]
    elif "vit_hidden_dim" not in config:  # a transformers export
        tokenizer = open_tokenizer("model.tokenizer" if chosen else _KEY, chosen or location)
        tokenizer.chat_template = (tokenizer.chat_template or CHATML).removeprefix(JOINING_PARTS)
    else:
        own = location if find_files(_KEY, location, "tokenizer.json") else config["lm_tokenizer"]
        tokenizer = open_tokenizer("model.tokenizer", chosen or own)
        add_tokens(tokenizer, list(config["vlm_extra_tokens"].values()))
        tokenizer.chat_template = config.get("lm_chat_template", CHATML)
    if len(tokenizer) > (rows := architecture.language.vocab_size):
        raise UserError(
            f"model.tokenizer has {len(tokenizer):,} tokens with those for images, but {location} "
            f"has rows for {rows:,}. Name the tokenizer that it was trained with."
        )
    return tokenizer


def open_published(location: str, architecture: Architecture) -> dict[str, LazyTensor]:
    stored = open_model_weights(_KEY, location)
    stored.pop("decoder.rotary_embd.inv_freq", None)
    weights = renamed(stored, _FROM_SMOLVLM | _FROM_NANOVLM)
    for name in [name for name in weights if ".qkv_proj." in name]:
        fused = weights.pop(name)
        for letter, third in zip("qkv", fused.split_rows([fused.shape[0] // 3] * 3), strict=True):
            weights[name.replace("qkv", letter)] = third
    if positions := weights.get(name := "vision.embeddings.position_embedding.weight"):
        weights[name] = positions.reshaped(*positions.shape[-2:])
    return untied(weights, architecture.language, "language.")


def _nanovlm(location: str, config: Mapping[str, Any]) -> Architecture:
    tokens = list(config["vlm_extra_tokens"].values())
    if PLACEHOLDER not in tokens or not set(tokens) <= {PLACEHOLDER, GLOBAL_VIEW, *GRID_TOKENS}:
        raise UserError(f"{_KEY}: {location} has other vlm_extra_tokens than the published ones.")
    vision = vision_config(**{ours: config[theirs] for ours, theirs in VISION_KEYS.items()})
    language = {ours: config[theirs] for ours, theirs in LANGUAGE_KEYS.items()}
    language |= {"model_type": "llama", "rope_theta": config["lm_re_base"]}
    architecture = Architecture(
        vision,
        config_of(language),
        config["mp_pixel_shuffle_factor"],
        "nanovlm",
        pixel_range=(0, 1),  # not SigLIP's own, but what these weights were trained on
        max_side=config["max_img_size"],
        enlarge=config.get("resize_to_max_side_len", False),
    )
    if (stated := config.get("mp_image_token_length")) not in (None, architecture.tile_tokens):
        raise UserError(
            f"{_KEY}: {location} has mp_image_token_length: {stated}, but its other sizes give "
            f"{architecture.tile_tokens} tokens for a tile."
        )
    return architecture


def _idefics3(location: str, config: Mapping[str, Any]) -> Architecture:
    with loading(_KEY, location):
        whole = config_of(config)  # fills in the sizes that the file leaves out
    language = dense_config(_KEY, location, whole.text_config.to_dict())
    language.tie_word_embeddings = whole.tie_word_embeddings
    vision = vision_config(**whole.vision_config.to_dict())
    if find_files(_KEY, location, PROCESSOR_FILE.name):  # a transformers export
        tiling = read_config(_KEY, location, "processor_config.json")
        sizes = {key: tiling[key] for key in ("max_side", "enlarge")}
        return Architecture(vision, language, whole.scale_factor, "nanovlm", (-1, 1), **sizes)
    images = read_config(_KEY, location, "preprocessor_config.json")
    mean, std = images["image_mean"][0], images["image_std"][0]
    is_split = images.get("do_image_splitting", True)
    return Architecture(
        vision,
        language,
        whole.scale_factor,
        "smolvlm",
        pixel_range=(-mean / std, (1 - mean) / std),
        max_side=images["size"]["longest_edge"] if is_split else vision.image_size,
        enlarge=True,
    )
