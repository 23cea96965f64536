"""The mean of several checkpoints of a run."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ds_train.checkpoint.format import Checkpoint, oldest_first
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError
from ds_train.files import read_log
from ds_train.recipe.schema import ValidationSection


def choose_checkpoints(run: Path, wish: str, validation: ValidationSection) -> list[Checkpoint]:
    """`wish` is K, `last:K` or `best:K`. They come oldest first."""
    if not (match := re.fullmatch("(?:(last|best)[:=]?)?([1-9][0-9]{0,5})", wish)):
        raise UserError(f"--average: write last:K or best:K, such as last:3, and not '{wish}'.")
    folder = run / "checkpoints" if (run / "checkpoints").is_dir() else run
    if not (checkpoints := [Checkpoint.open(path) for path in oldest_first(folder)]):
        raise UserError(f"--average: {run} is not a run folder. Name the run's.")
    count, kind = int(match[2]), "checkpoint(s)"
    if match[1] == "best":
        checkpoints = _worst_first(checkpoints, folder.resolve().parent, validation)
        kind += f" with a comparable {validation.metric} in validation.jsonl"
    if len(checkpoints) < count:
        raise UserError(f"--average: {run} has only {len(checkpoints)} {kind}. Ask for fewer.")
    return sorted(checkpoints[-count:], key=lambda each: each.manifest.progress.step)


def mean_weights(models: Sequence[Weights]) -> dict[str, LazyTensor]:
    def mean(name: str) -> Tensor:
        total = torch.zeros(models[0][name].shape, dtype=torch.float64)  # equal values stay exact
        for weights in models:
            total += weights[name].read()
        return (total / len(models)).float()

    return {name: LazyTensor.of(t.shape, partial(mean, name)) for name, t in models[0].items()}


def _worst_first(
    checkpoints: Sequence[Checkpoint], run: Path, validation: ValidationSection
) -> list[Checkpoint]:
    values = {row["step"]: row.get(validation.metric) for row in read_log(run / "validation.jsonl")}
    latest, sign = checkpoints[-1].manifest.progress.best, 1 if validation.is_maximised else -1
    ranked = []
    for checkpoint in checkpoints:
        progress = checkpoint.manifest.progress
        is_comparable = latest and progress.best and progress.best.basis == latest.basis
        if is_comparable and (value := values.get(progress.step)) is not None:
            # Of equals, the first is best.
            ranked.append((sign * value, -progress.step, checkpoint))
    return [checkpoint for *_, checkpoint in sorted(ranked)]
