"""Other people's models as shapes alone. No weight is read, or downloaded."""

from pathlib import Path
from typing import Any

import torch

from ds_train.checkpoint.pretrained import (
    fetch_file,
    from_pretrained,
    headers_only,
    loading,
    read_config,
)
from ds_train.checkpoint.weights import Weights, open_weight_file, open_weight_files
from ds_train.nn.encoders.flux_autoencoder import load_flux_autoencoder
from ds_train.nn.encoders.vae import Vae, vae_subfolder
from ds_train.recipe.family_schema import VaeSection
from ds_train.recipe.names import HubName

_VAE_KEY = "encoders.vae.path"


def meta_transformer(
    key: str, location: str, dtype: torch.dtype, trust: bool = False, subfolder: str = ""
) -> Any:
    from transformers import AutoConfig, AutoModel

    config = from_pretrained(
        AutoConfig, key, location, subfolder=subfolder, trust_remote_code=trust
    )
    with loading(key, location), torch.device("meta"):
        model = AutoModel.from_config(config, dtype=dtype, trust_remote_code=trust)
    return model.requires_grad_(False).eval()


def meta_vae(settings: VaeSection, dtype: torch.dtype) -> Vae:
    from diffusers import AutoencoderKL

    path = settings.path
    with loading(_VAE_KEY, path), headers_only(), torch.device("meta"):
        if path.endswith(".safetensors"):
            model = load_flux_autoencoder(_open_file(path), dtype)
        else:
            name = Path(vae_subfolder(settings), "config.json").as_posix()
            model = AutoencoderKL.from_config(read_config(_VAE_KEY, path, name))
    return Vae(torch.nn.Module.to(model, dtype).requires_grad_(False).eval()).fitting(settings)


def _open_file(location: str) -> Weights:
    if (name := HubName.of(location)) and name.file:
        return open_weight_files(_VAE_KEY, str(name._replace(file=None)), [name.file])[0]
    return open_weight_file(fetch_file(_VAE_KEY, location))
