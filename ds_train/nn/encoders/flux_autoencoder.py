"""Opens FLUX's own `ae.safetensors` as the diffusers model that computes the same function."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ds_train.checkpoint.weights import LazyTensor, Weights, renamed
from ds_train.files import cache_dir, replacing

_SCALE, _SHIFT = 0.3611, 0.1159
_TO_FLUX = {
    r"down_blocks\.(\d+)\.resnets": r"down.\1.block",
    r"down_blocks\.(\d+)\.downsamplers\.0": r"down.\1.downsample",
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"\.group_norm": ".norm",
    r"\.to_out\.0": ".proj_out",
    r"\.to_([qkv])": r".\1",
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
}


def flux_config_folder() -> Path:
    """One in the cache, with a config of the published sizes and no weights."""
    config = {
        "_class_name": "AutoencoderKL",
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "latent_channels": 16,
    }
    (folder := cache_dir() / "flux-vae-sizes").mkdir(exist_ok=True)
    with replacing(folder / "config.json") as scratch:
        scratch.write_text(json.dumps(config))
    return folder


def load_flux_autoencoder(stored: Weights, dtype: torch.dtype) -> Any:
    """The file has no config, so the sizes follow from its tensors."""
    from diffusers import AutoencoderKL
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    widths = list(_rows_of_each(stored, "encoder.down.{}.block.0.conv1.weight"))
    if not widths or "decoder.conv_in.weight" not in stored or "quant_conv.weight" in stored:
        raise ValueError("it is not in the layout of FLUX's ae.safetensors.")
    with torch.device("meta"):
        model = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * len(widths),
            up_block_types=["UpDecoderBlock2D"] * len(widths),
            block_out_channels=widths,
            layers_per_block=len(list(_rows_of_each(stored, "encoder.down.0.block.{}.conv1.bias"))),
            latent_channels=stored["decoder.conv_in.weight"].shape[1],
            scaling_factor=_SCALE,
            shift_factor=_SHIFT,
            use_quant_conv=False,
            use_post_quant_conv=False,
        )
    state = {name: tensor.read().to(dtype) for name, tensor in stored.items()}
    try:
        converted = convert_ldm_vae_checkpoint(state, model.config)
        if len(converted) != len(state) or any(each is None for each in converted.values()):
            raise ValueError("its tensors are not those of FLUX's ae.safetensors.")
        model.load_state_dict(converted, assign=True)
    except (KeyError, RuntimeError) as error:
        raise ValueError(" ".join(str(error).split())[:300]) from None
    return model


def flux_weights(model: Any) -> dict[str, LazyTensor] | None:
    """The way back, unless FLUX's code would compute something else with them."""
    config = model.config
    fixed = {"scaling_factor": _SCALE, "shift_factor": _SHIFT, "norm_num_groups": 32}
    fixed |= {"use_quant_conv": False, "use_post_quant_conv": False}
    if any(config[key] != value for key, value in fixed.items()):
        return None
    names, levels = dict(_TO_FLUX), len(config.block_out_channels)
    for block in range(levels):
        names[rf"up_blocks\.{block}\.resnets"] = f"up.{levels - 1 - block}.block"
        names[rf"up_blocks\.{block}\.upsamplers\.0"] = f"up.{levels - 1 - block}.upsample"
    return {
        name: LazyTensor.of((*value.shape, *[1, 1] * (value.dim() == 2)), value.detach)
        for name, value in renamed(model.state_dict(), names).items()
    }


def _rows_of_each(stored: Weights, pattern: str) -> Iterator[int]:
    for name in itertools.takewhile(stored.__contains__, map(pattern.format, itertools.count())):
        yield stored[name].shape[0]
