"""Small unified models, and the published layout's missing tokenizer."""

import json

from tests.helpers import build_family, image_bytes, write_image_shards, write_tar
from tests.text_helpers import numbered_tokenizer, write_conversations, write_jsonl

SMALL = [
    "model.language={width: 16, layers: 2, heads: 2, kv_heads: 1, mlp_width: 16}",
    "model.vision={width: 8, layers: 1, heads: 2, mlp_width: 8}",
    "model={latents: {grid: 6}, interpolate_positions: false}",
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
        "model={latents: {patch_size: null}, interpolate_positions: null}",
        "encoders.vae={channels: 16, stride: 2}",
        "images={latents: {max_side: 16}, vit: {max_side: 16}, vit_condition: {max_side: 12}}",
    ]


def published_family(folder, scratch, *overrides):
    overrides = [*published_overrides(folder, scratch), *overrides]
    return build_family(*overrides, recipe=f"{folder.name}/tiny")


def small_teacher(folder, kind="dinov2"):
    import torch
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 12}
    extra = {"patch_size": 3} if kind == "dinov2" else {"patch_size": 4, "num_register_tokens": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, intermediate_size=8, **sizes, **extra)
    AutoModel.from_config(config).save_pretrained(folder)
    return folder


def small_vae(channels=4):
    import torch
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    return AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[32, 64],
        latent_channels=channels,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def save_in_flux_layout(vae, path):
    from safetensors.torch import save_file

    names = [
        *[(f"down_blocks.{n}.resnets", f"down.{n}.block") for n in (0, 1)],
        *[(f"up_blocks.{n}.resnets", f"up.{1 - n}.block") for n in (0, 1)],
        *[(f"mid_block.resnets.{n}", f"mid.block_{n + 1}") for n in (0, 1)],
        ("down_blocks.0.downsamplers.0", "down.0.downsample"),
        ("up_blocks.0.upsamplers.0", "up.1.upsample"),
        ("mid_block.attentions.0", "mid.attn_1"),
        *[("group_norm", "norm"), ("to_out.0", "proj_out"), ("to_", "")],
        *[("conv_shortcut", "nin_shortcut"), ("conv_norm_out", "norm_out")],
    ]
    tensors = {}
    for name, value in vae.state_dict().items():
        for old, new in names:
            name = name.replace(old, new)
        tensors[name] = value[:, :, None, None] if value.ndim == 2 else value
    save_file(tensors, path)
    return path


def write_mixture(folder):
    """An override for four sources: captioned images, edit chains, questions and plain text."""
    write_image_shards(folder / "captioned", [12])
    write_conversations(folder / "talk", 12, with_images=True)
    write_jsonl(folder / "prose.jsonl", [{"text": "abc " * (1 + n)} for n in range(6)])
    chains = {}
    for number in range(8):
        for step, color in enumerate(["red", "blue", "green"]):
            chains[f"{number}.{step}.png"] = image_bytes((8 + number, 12), color=color)
        chains[f"{number}.json"] = json.dumps({"instruction_list": [["blue", "cool"], ["green"]]})
    write_tar(folder / "edits.tar", chains)
    paths = [folder / name for name in ("captioned", "edits.tar", "talk/talk.jsonl", "prose.jsonl")]
    return f"data.sources={json.dumps([{'path': str(path)} for path in paths])}"


def uncached_logits(family, model, segments):
    """Of one sample, under training's own attention."""
    batch, clean = family.prepare(family.collate([segments]))
    return model(batch.stream._replace(labels=None), batch.patches, clean.noised(batch.images)).text


def generated(family, model, decoding):
    (output,) = family.run(model, [decoding])
    return output
