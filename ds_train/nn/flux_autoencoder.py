"""Opens FLUX's own `ae.safetensors` as the diffusers model that computes the same function."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ds_train.weights import Weights, open_weight_file, renamed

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


def load_flux_autoencoder(path: Path, dtype: torch.dtype) -> Any:
    """The file has no config, so the sizes follow from its tensors."""
    from diffusers import AutoencoderKL

    stored = open_weight_file(path)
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


def _rows_of_each(stored: Weights, pattern: str) -> Iterator[int]:
    for name in itertools.takewhile(stored.__contains__, map(pattern.format, itertools.count())):
        yield stored[name].shape[0]
