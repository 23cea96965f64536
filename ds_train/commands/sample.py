"""`ds-train sample`: generates from trained weights on one device, without DeepSpeed."""

import json
import logging
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ds_train.checkpoint.weights import Weights, stored_tensors
from ds_train.commands.trained import Trained
from ds_train.distributed import devices
from ds_train.errors import UserError
from ds_train.families import load_family
from ds_train.family import EncoderUse, Family, Output, Prompt
from ds_train.previews import captioned, parts_of, preview_prompts, prompt_image, save_grid
from ds_train.terminal import echo

logger = logging.getLogger(__name__)
_LISTING = "prompts.jsonl"


def sample(
    run: Path,
    texts: Sequence[str],
    image: Path | None,
    out: Path,
    ema: bool | None,
    overrides: Sequence[str],
) -> None:
    trained = Trained.open(run, overrides, wants_ema=bool(ema))
    recipe, checkpoint = trained.recipe, trained.checkpoint
    use_ema = trained.uses_ema(ema)
    if unwritable := [text for text in texts if re.search("[\ud800-\udfff]", text)]:
        raise UserError(f"--prompt: {unwritable[0]!a} is not UTF-8 text.")
    if not (prompts := [Prompt(text) for text in texts] or preview_prompts(recipe.sample)):
        raise UserError("give at least one --prompt; the recipe has no sample.prompts.")
    if image:
        given = prompt_image(str(image), "--image")
        prompts = [replace(prompt, image=given) for prompt in prompts]
    if (listing := out / _LISTING).exists() and not _is_listing(listing):
        raise UserError(f"{listing} was not written by ds-train sample. Give --out another folder.")
    out.mkdir(parents=True, exist_ok=True)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = devices.precision_alone(recipe.train.precision, device)
    devices.use_precision(precision)
    family = load_family(recipe, trained.files, is_training=False)
    trained.check_encoders(overrides, lambda: family)
    for prompt in prompts:
        family.check_prompt(prompt)
    family.load_encoders_for(EncoderUse(prompts), device, devices.encoder_dtype(precision))
    weights = (
        checkpoint.merged_weights(use_ema)
        if checkpoint
        else family.published_weights(str(recipe.model.init_from), use_ema)
    )
    model = load_model(family, weights, device, devices.DTYPES[precision])
    kind = "EMA" if use_ema else "exported" if trained.is_export else "raw"
    logger.info(f"Sampling from the {kind} weights of {trained.path}")
    with torch.no_grad():
        outputs = family.generate(model, prompts)
    _write(out, prompts, outputs)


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


def _is_listing(file: Path) -> bool:
    return bool(re.match(rb'\Z|\{"file": "[0-9]{4}', file.read_bytes()))


def _write(out: Path, prompts: Sequence[Prompt], outputs: Sequence[Output]) -> None:
    """Numbers go on from what the folder holds, so that nothing is overwritten."""
    taken = (re.fullmatch(r"(?:grid-)?([0-9]+)(-.*)?", path.stem) for path in out.iterdir())
    first = max((int(stem[1]) for stem in taken if stem), default=-1) + 1
    with (out / _LISTING).open("a") as listing:
        for number, (prompt, output) in enumerate(zip(prompts, outputs, strict=True), start=first):
            for name, part in parts_of(output).items():
                stem = f"{number:04d}-{name}".removesuffix("-")
                path = out / f"{stem}.{'txt' if isinstance(part, str) else 'png'}"
                if isinstance(part, str):
                    path.write_text(part, encoding="utf-8")
                else:
                    part.save(path)
                listing.write(json.dumps({"file": path.name, "prompt": prompt.text}) + "\n")
                echo(f"{path}  {prompt.text}")
                if isinstance(part, str):
                    echo(textwrap.indent(part, "    "))
    if sum(len(parts_of(output)) for output in outputs) > 1:
        save_grid(out / f"grid-{first:04d}", captioned(prompts, outputs))
