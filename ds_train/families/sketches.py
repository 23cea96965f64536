"""Other people's models as shapes alone. No weight is read, or downloaded."""

from pathlib import Path
from typing import Any

import torch

from ds_train.errors import UserError
from ds_train.hub_names import HubName
from ds_train.nn.flux_autoencoder import load_flux_autoencoder
from ds_train.nn.vae import Vae, vae_subfolder
from ds_train.pretrained import from_pretrained, loading, read_config
from ds_train.recipe.image_schema import VaeSection

_VAE_KEY = "encoders.vae.path"
_FLUX_WIDTHS = (128, 256, 512, 512)


def sketch_transformer(
    key: str, location: str, dtype: torch.dtype, trust: bool = False, subfolder: str = ""
) -> Any:
    from transformers import AutoConfig, AutoModel

    config = from_pretrained(
        AutoConfig, key, location, subfolder=subfolder, trust_remote_code=trust
    )
    with loading(key, location), torch.device("meta"):
        model = AutoModel.from_config(config, dtype=dtype, trust_remote_code=trust)
    return model.requires_grad_(False).eval()


def sketch_vae(settings: VaeSection, dtype: torch.dtype) -> Vae:
    from diffusers import AutoencoderKL

    path = Path(settings.path)
    with loading(_VAE_KEY, settings.path), torch.device("meta"):
        if path.suffix == ".safetensors" and path.is_file():
            model = load_flux_autoencoder(path, dtype)
        else:
            model = AutoencoderKL.from_config(_vae_config(settings))
    return Vae(torch.nn.Module.to(model, dtype).requires_grad_(False).eval()).fitting(settings)


def _vae_config(settings: VaeSection) -> dict[str, Any]:
    if not settings.path.endswith(".safetensors"):
        name = Path(vae_subfolder(settings), "config.json").as_posix()
        return read_config(_VAE_KEY, settings.path, name)
    if not ((on_hub := HubName.of(settings.path)) and on_hub.file):
        raise UserError(f"{_VAE_KEY}: {settings.path} does not exist.")
    return {  # FLUX's own file has no config
        "down_block_types": ["DownEncoderBlock2D"] * len(_FLUX_WIDTHS),
        "up_block_types": ["UpDecoderBlock2D"] * len(_FLUX_WIDTHS),
        "block_out_channels": _FLUX_WIDTHS,
        "layers_per_block": 2,
        "latent_channels": settings.channels,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    }
