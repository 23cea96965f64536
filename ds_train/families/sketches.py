"""Other people's models as shapes alone. No weight is read, or downloaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from ds_train.data.sources import may_be_on_hub
from ds_train.errors import UserError, first_line
from ds_train.nn.flux_autoencoder import load_flux_autoencoder
from ds_train.nn.vae import Vae
from ds_train.pretrained import loading, read_config
from ds_train.recipe.image_schema import VaeSection

_VAE_KEY = "encoders.vae.path"
_FLUX_WIDTHS = (128, 256, 512, 512)
_MAY_DOWNLOAD = ContextVar("may_download", default=True)


@contextmanager
def without_weights() -> Iterator[None]:
    """Inside it, `shapes_on_hub` fails where its caller would have to download them."""
    token = _MAY_DOWNLOAD.set(False)
    try:
        yield
    finally:
        _MAY_DOWNLOAD.reset(token)


def sketch_transformer(key: str, location: str, dtype: torch.dtype, trust: bool = False) -> Any:
    from transformers import AutoConfig, AutoModel

    with loading(key, location):
        config = AutoConfig.from_pretrained(location, trust_remote_code=trust)
        with torch.device("meta"):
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
        is_itself = (Path(settings.path) / "config.json").is_file() or not settings.subfolder
        name = "config.json" if is_itself else f"{settings.subfolder}/config.json"
        return read_config(_VAE_KEY, settings.path, name)
    if not may_be_on_hub(settings.path.rpartition("/")[0]):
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


def shapes_on_hub(location: str, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """From the headers of the first of these safetensors files, whole or in shards.

    Empty for a local model, and where the Hub does not answer: its cache may still hold the files.
    """
    from huggingface_hub import HfApi, try_to_load_from_cache

    if Path(location).exists():
        return {}
    hub = HfApi()
    try:
        files = hub.list_repo_files(location)
        for name in names:
            shards = {name} & set(files)
            if not shards and (index := f"{name}.index.json") in files:
                shards = set(read_config("model.init_from", location, index)["weight_map"].values())
            if shards:
                headers = (hub.parse_safetensors_file_metadata(location, each) for each in shards)
                return {n: tuple(t.shape) for header in headers for n, t in header.tensors.items()}
    except Exception as error:  # the Hub's errors share no base class
        wanted = (name + ending for name in names for ending in ("", ".index.json"))
        is_cached = any(isinstance(try_to_load_from_cache(location, each), str) for each in wanted)
        if not (is_cached or _MAY_DOWNLOAD.get()):
            raise UserError(
                f"model.init_from: cannot read the shapes of {location} without its weights: "
                f"{first_line(error)} Try again, or download it and name its folder."
            ) from None
    return {}
