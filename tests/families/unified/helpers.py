"""Small unified models, and the published layout's missing tokenizer."""

import json

from tests.helpers import build_family
from tests.text_helpers import numbered_tokenizer

SMALL = [
    "model.language={width: 16, layers: 2, heads: 2, kv_heads: 1, mlp_width: 16}",
    "model.vision={width: 8, layers: 1, heads: 2, mlp_width: 8}",
    "data.workers=0",
    "sample.prompts=[]",
]


def small_family(name, *overrides):
    return build_family(*SMALL, *overrides, recipe=f"{name}/tiny")


def reference_tokenizer(folder, scratch):
    ids = json.loads((folder / "case.json").read_text())["special_tokens"]
    is_masked = "mask_token_id" in ids
    ends = ("<|startoftext|>", "<|endoftext|>") if is_masked else ("<|im_start|>", "<|im_end|>")
    special = {
        "bos_token": (ends[0], ids["bos_token_id"]),
        "eos_token": (ends[1], ids["eos_token_id"]),
        "cls_token": ("<|vision_start|>", ids["start_of_image"]),
        "sep_token": ("<|vision_end|>", ids["end_of_image"]),
    }
    if is_masked:
        special["mask_token"] = ("<mask>", ids["mask_token_id"])
    size = json.loads((folder / "llm_config.json").read_text())["vocab_size"]
    return numbered_tokenizer(scratch, size, **special)


def published_overrides(folder, scratch):
    """For a tiny recipe to start from a reference checkpoint."""
    return [
        f"model={{init_from: {folder}, tokenizer: {reference_tokenizer(folder, scratch)}}}",
        "model.latents.patch_size=null",
        "encoders.vae={channels: 16, stride: 2}",
        "images={latents: {max_side: 16}, vit: {max_side: 16}, vit_condition: {max_side: 12}}",
    ]


def published_family(folder, scratch, *overrides):
    overrides = [*published_overrides(folder, scratch), *overrides]
    return build_family(*overrides, recipe=f"{folder.name}/tiny")
