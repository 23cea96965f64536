"""Opens FLUX's own `ae.safetensors` as the diffusers model that computes the same function."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ds_train.checkpoint.weights import LazyTensor, Weights, renamed

_SCALE, _SHIFT = 0.3611, 0.1159
_NAMES = {
    r"down\.(\d+)\.block": r"down_blocks.\1.resnets",
    r"down\.(\d+)\.downsample": r"down_blocks.\1.downsamplers.0",
    r"mid\.block_1": "mid_block.resnets.0",
    r"mid\.block_2": "mid_block.resnets.1",
    r"mid\.attn_1\.norm": "mid.attn_1.group_norm",
    r"mid\.attn_1\.([qkv])\.": r"mid.attn_1.to_\1.",
    r"mid\.attn_1\.proj_out": "mid.attn_1.to_out.0",
    r"mid\.attn_1": "mid_block.attentions.0",
    r"nin_shortcut": "conv_shortcut",
    r"\.norm_out": ".conv_norm_out",
}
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


def load_flux_autoencoder(stored: Weights, dtype: torch.dtype) -> Any:
    """The file has no config, so the sizes follow from its tensors."""
    from diffusers import AutoencoderKL

    widths = list(_rows_of_each(stored, "encoder.down.{}.block.0.conv1.weight"))
    if not widths or "decoder.conv_in.weight" not in stored or "quant_conv.weight" in stored:
        raise ValueError("it is not in the layout of FLUX's ae.safetensors.")
    names = dict(_NAMES)
    for level in range(len(widths)):  # the decoder's levels are numbered from the other end
        block = f"up_blocks.{len(widths) - 1 - level}"
        names[rf"\.up\.{level}\.block"] = f".{block}.resnets"
        names[rf"\.up\.{level}\.upsample"] = f".{block}.upsamplers.0"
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
    state = {name: tensor.read().to(dtype) for name, tensor in renamed(stored, names).items()}
    for name in state:
        if ".attentions." in name:
            state[name] = state[name].squeeze()  # 1 x 1 kernels there, and linear layers here
    try:
        model.load_state_dict(state, assign=True)
    except RuntimeError as error:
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
