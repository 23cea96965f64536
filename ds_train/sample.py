"""`ds-train sample`: generates from a checkpoint on one device, without DeepSpeed."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import nn

from ds_train.data.images import decode_image
from ds_train.engine import devices
from ds_train.engine.checkpoint import Checkpoint
from ds_train.errors import SkipSample, UserError
from ds_train.families import load_family
from ds_train.family import Family, Prompt
from ds_train.recipe.loading import restore_recipe
from ds_train.sheets import save_outputs
from ds_train.weights import Weights, stored_tensors


def sample(
    run: Path,
    texts: Sequence[str],
    image: Path | None,
    out: Path,
    ema: bool | None,
    overrides: Sequence[str],
) -> None:
    """With `ema` None, the EMA is used if the checkpoint has one."""
    checkpoint = Checkpoint.find(run)
    if checkpoint is None:
        raise UserError(f"{run} is not a checkpoint, or a run folder that has one.")
    if ema and not checkpoint.has_ema:
        raise UserError(f"--ema: {checkpoint.path} has no EMA. Leave the flag out.")
    use_ema = checkpoint.has_ema if ema is None else ema
    recipe = restore_recipe(checkpoint.manifest.recipe, str(checkpoint.path), overrides)
    if any(override.startswith(("model", "family")) for override in overrides):
        raise UserError("the checkpoint decides the model. Drop the overrides of model and family.")
    if not (texts := texts or recipe.sample.prompts):
        raise UserError("give at least one --prompt; the recipe has no sample.prompts.")
    picture = _open_picture(image) if image else None
    out.mkdir(parents=True, exist_ok=True)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = recipe.train.precision
    if precision == "auto" or device.type == "cpu":
        precision = devices.default_precision(device)
    devices.use_precision(precision)
    family = load_family(recipe)
    family.load_encoders(device, devices.encoder_dtype(precision))
    model = load_model(family, checkpoint.model_weights(use_ema), device, devices.DTYPES[precision])
    print(f"Sampling from the {'EMA' if use_ema else 'raw'} weights of {checkpoint.path}")
    with torch.no_grad():
        outputs = family.generate(model, [Prompt(text, picture) for text in texts])
    _write(out, texts, outputs)


def load_model(
    family: Family[Any], weights: Weights, device: torch.device, dtype: torch.dtype
) -> nn.Module:
    with device:
        model = family.build_model()
    for name, tensor in stored_tensors(model).items():
        if name not in weights or weights[name].shape != tensor.shape:
            raise UserError(f"the checkpoint's {name} does not fit the model. Drop the overrides.")
        if isinstance(tensor, nn.Parameter):  # buffers keep their precision, as in training
            tensor.data = tensor.data.to(dtype)
        weights[name].read_into(tensor.data.view(-1))
    return model.eval()


def _open_picture(path: Path) -> Image:
    try:
        return decode_image(path.read_bytes())
    except (OSError, SkipSample) as error:
        raise UserError(f"--image: {path}: {error}") from None


def _write(out: Path, texts: Sequence[str], outputs: Sequence[Image | str]) -> None:
    """Numbers go on from what the folder holds, so that nothing is overwritten."""
    taken = [int(path.stem) for path in out.iterdir() if path.stem.isdecimal()]
    numbers = itertools.count(first := max(taken, default=-1) + 1)
    with (out / "prompts.jsonl").open("a") as listing:
        for text, output in zip(texts, outputs, strict=True):
            path = out / f"{next(numbers):04d}.{'txt' if isinstance(output, str) else 'png'}"
            if isinstance(output, str):
                path.write_text(output, encoding="utf-8")
            else:
                output.save(path)
            listing.write(json.dumps({"file": path.name, "prompt": text}) + "\n")
            print(f"{path}  {text}")
    if len(outputs) > 1:
        save_outputs(out / f"grid-{first:04d}", texts, outputs)
