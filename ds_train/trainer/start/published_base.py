"""The frozen weights that a LoRA run's checkpoints leave on the Hub, under their commit."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ds_train.checkpoint.format import Checkpoint
from ds_train.checkpoint.pretrained import may_download_weights
from ds_train.checkpoint.weights import Weights
from ds_train.errors import UserError
from ds_train.families import load_exporter, restore_recipe
from ds_train.recipe.names import HubName

_HASHED_VALUES = 256  # of each tensor


def is_pinned(location: str | None) -> bool:
    name = HubName.of(location or "")
    return bool(name and re.fullmatch("[0-9a-f]{40}", name.revision or ""))


def sampled_digest(weights: Weights, names: Sequence[str]) -> str:
    """Tells a copy of the model from a fine-tune of it. A copy in bf16 is still a copy."""
    digest = hashlib.sha256()
    for name in names:
        count = min(math.prod(weights[name].shape), _HASHED_VALUES)
        values = weights[name].flat_part(0, count).read().to(torch.bfloat16)
        digest.update(values.float().numpy().tobytes())
    return digest.hexdigest()


def holds_published_base(weights: Weights, checkpoint: Checkpoint) -> bool:
    if (left := checkpoint.manifest.published_base) is None:
        return True
    shapes = checkpoint.manifest.shapes
    if not all(name in weights and weights[name].shape == shapes[name] for name in left.tensors):
        return False
    return not may_download_weights() or sampled_digest(weights, left.tensors) == left.digest


def with_published_base(checkpoint: Checkpoint, copy: str | None = None) -> Checkpoint:
    """One that can read all its tensors. `copy` may be a local copy of the published ones."""
    if checkpoint.manifest.published_base is None:
        return checkpoint
    origin = checkpoint.manifest.origin
    assert origin and origin.location
    recipe = restore_recipe(checkpoint.manifest.recipe, str(checkpoint.path))
    files, problems = checkpoint.files_for(recipe.family), []
    # Without files of its own a family needs its encoders to load, and its exporter does not.
    exporter = load_exporter(recipe, files)
    opener = exporter.family() if files else exporter
    for location in (
        [copy, origin.location] if copy and _is_local_model(copy) else [origin.location]
    ):
        try:
            weights = opener.published_weights(location, origin.ema)
        except UserError as error:
            problems.append(str(error).removeprefix("model.init_from: "))
            continue
        if holds_published_base(weights, checkpoint):
            return replace(checkpoint, published_weights=weights)
        problems.append(f"{location} holds other weights.")
    raise UserError(
        f"{checkpoint.path} needs the frozen weights of {origin.location}, but "
        f"{' '.join(problems)} Or name a copy of them in model.init_from. The adapters are intact, "
        "for 'ds-train export --adapter'."
    )


def _is_local_model(location: str) -> bool:
    return Path(location).exists() and not Checkpoint.find(Path(location))
