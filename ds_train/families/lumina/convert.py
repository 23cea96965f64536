"""Opens published Lumina weights, in the original layout or in diffusers'."""

from pathlib import Path

from ds_train.checkpoint.pretrained import find_files, read_config
from ds_train.checkpoint.weights import LazyTensor, open_model_weights, renamed, weight_files
from ds_train.errors import UserError
from ds_train.families.config_keys import KnownKeys
from ds_train.families.lumina.architecture import PUBLISHED_KEYS
from ds_train.families.lumina.recipe import LuminaModel

_KEY = "model.init_from"
RAW, EMA = "consolidated.00-of-01", "consolidated_ema.00-of-01"
_DIFFUSERS = "diffusion_pytorch_model.safetensors"
_CONFIGS = {
    "model_args.json": "upstream",
    "transformer/config.json": "diffusers",
    "config.json": "diffusers",
}
# The tensors' shapes show these, or they only size the tables of rotations.
_OTHER_KEYS = ("in_channels", "out_channels", "cap_feat_dim", "axes_lens", "sample_size")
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


def check_config(model: LuminaModel, location: str) -> None:
    """The recipe gives the architecture, and these of its values leave no trace in the shapes."""
    if Path(location).is_file():
        return
    shape = model.architecture()
    for name in find_files(_KEY, location, *_CONFIGS):
        values, keys = read_config(_KEY, location, name), PUBLISHED_KEYS[_CONFIGS[name]]
        if name == "config.json" and "_class_name" not in values:
            continue  # it is not the transformer's
        known = KnownKeys({*keys.values(), *_OTHER_KEYS, "scaling_factor", "model_parallel_size"})
        known.check(_KEY, f"the {name} of {location}", values, model.ignore_config_keys)
        if values.get(keys["width"], shape.width) != shape.width:
            return  # the tensors are compared next
        for ours in ("heads", "kv_heads", "rope_dims", "norm_eps"):
            stated, own = values.get(theirs := keys[ours]), getattr(shape, ours)
            own = list(own) if isinstance(own, tuple) else own
            if stated not in (None, own) and theirs not in model.ignore_config_keys:
                raise UserError(
                    f"{_KEY}: the {name} of {location} has {theirs}: {stated}, but the recipe's "
                    f"model has {own}. Set model.{ours} to the first."
                )
        return


def open_published(location: str, ema: bool) -> dict[str, LazyTensor]:
    if ema and Path(location).is_file():
        raise UserError(f"{_KEY} names a single file, so model.init_ema has nothing to choose.")
    names = _file_names(location, ema)
    if not (Path(location).is_file() or any(weight_files(_KEY, location, n) for n in names)):
        raise UserError(
            f"{_KEY}: {location} has no {'EMA ' if ema else ''}weights: no ds_train checkpoint, "
            f"and none of {', '.join(names)}."
        )
    weights = renamed(open_model_weights(_KEY, location, names), {r"^model\.diffusion_model\.": ""})
    weights.pop("norm_final.weight", None)  # published, but never used
    return _from_diffusers(weights)


def _file_names(location: str, ema: bool) -> list[str]:
    stem = EMA if ema else RAW
    original = [f"{stem}.safetensors", f"{stem}.pth"]
    if ema:
        return original
    of_diffusers = [_DIFFUSERS, f"transformer/{_DIFFUSERS}"]
    # The release has both layouts, and a .pth file has no header that `check` could fetch.
    return original + of_diffusers if Path(location).exists() else of_diffusers + original


def _from_diffusers(weights: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Names in the original layout match none of the patterns, and pass unchanged."""
    for block in [name.split(".attn.")[0] for name in weights if ".attn.to_q.weight" in name]:
        names = [f"{block}.attn.to_{letter}.weight" for letter in "qkv"]
        if all(name in weights for name in names):
            parts = [weights.pop(name) for name in names]
            weights[f"{block}.attention.qkv.weight"] = LazyTensor.stack_rows(parts)
    return renamed(weights, _FROM_DIFFUSERS)
