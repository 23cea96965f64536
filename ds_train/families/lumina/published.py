"""Opens published Lumina weights, in the original layout or in diffusers'."""

from pathlib import Path

from ds_train.errors import UserError
from ds_train.pretrained import loading
from ds_train.weights import LazyTensor, open_weight_file, renamed, weight_files

_KEY = "model.init_from"
RAW, _EMA = "consolidated.00-of-01", "consolidated_ema.00-of-01"
_DIFFUSERS = "diffusion_pytorch_model.safetensors"
_FROM_DIFFUSERS = {
    r"^time_caption_embed\.timestep_embedder\.linear_1": "t_embedder.mlp.0",
    r"^time_caption_embed\.timestep_embedder\.linear_2": "t_embedder.mlp.2",
    r"^time_caption_embed\.caption_embedder": "cap_embedder",
    r"^norm_out\.linear_1": "final_layer.adaLN_modulation.1",
    r"^norm_out\.linear_2": "final_layer.linear",
    r"\.attn\.to_out\.0": ".attention.out",
    r"\.attn\.norm_([qk])": r".attention.\1_norm",
    r"\.norm1\.linear": ".adaLN_modulation.1",
    r"\.norm1(\.norm)?\.": ".attention_norm1.",
    r"\.norm2\.": ".attention_norm2.",
    r"\.feed_forward\.linear_": ".feed_forward.w",
}


def open_published(location: str, ema: bool) -> dict[str, LazyTensor]:
    path = Path(location)
    if path.is_file():
        if ema:
            raise UserError(f"{_KEY} names a single file, so model.init_ema has nothing to choose.")
        files = [path]
    else:
        files = _weight_files(path if path.is_dir() else _download(location, ema), ema)
    weights = {
        name.removeprefix("model.diffusion_model."): tensor
        for file in files
        for name, tensor in open_weight_file(file).items()
    }
    weights.pop("norm_final.weight", None)  # published, but never used
    return _from_diffusers(weights)


def _download(name: str, ema: bool) -> Path:
    from huggingface_hub import snapshot_download

    # A repository may hold both layouts, and one copy of the weights is enough.
    layouts = [f"{_EMA}.*"] if ema else ["transformer/*", f"{RAW}.*"]
    with loading(_KEY, name):
        for pattern in layouts:
            folder = Path(snapshot_download(name, allow_patterns=pattern))
            if any(folder.glob(pattern)):
                break
    return folder


def _weight_files(folder: Path, ema: bool) -> list[Path]:
    stem = _EMA if ema else RAW
    names = [f"{stem}.safetensors", f"{stem}.pth"]
    if not ema:
        names += [
            f"{subfolder}{_DIFFUSERS}{ending}"
            for subfolder in ("", "transformer/")
            for ending in ("", ".index.json")
        ]
    for file in (folder / name for name in names):
        if file.is_file():
            return weight_files(file)
    raise UserError(
        f"{_KEY}: {folder} has no {'EMA ' if ema else ''}weights: no ds_train checkpoint, and none "
        f"of {', '.join(names)}."
    )


def _from_diffusers(weights: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Names in the original layout match none of the patterns, and pass unchanged."""
    for block in [name.split(".attn.")[0] for name in weights if ".attn.to_q.weight" in name]:
        names = [f"{block}.attn.to_{letter}.weight" for letter in "qkv"]
        if all(name in weights for name in names):
            parts = [weights.pop(name) for name in names]
            weights[f"{block}.attention.qkv.weight"] = LazyTensor.stack_rows(parts)
    return renamed(weights, _FROM_DIFFUSERS)
