"""Trained weights as a whole model on one device, and what can be asked of it."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from ds_train.checkpoint.weights import Weights
from ds_train.commands.trained import LoraChoice, Trained
from ds_train.data.loader import load_steps
from ds_train.data.planner import plan_in_order
from ds_train.data.samples import Sample, Visit
from ds_train.distributed import devices
from ds_train.distributed.deferred import allocate, build_shapes
from ds_train.errors import SkipSample, UserError
from ds_train.evaluation.loss import LossTotals, measure_loss
from ds_train.families import load_family
from ds_train.family import Assessment, EncoderUse, Family
from ds_train.generation.batching import alone
from ds_train.generation.prompts import Output, Prompt
from ds_train.nn.inventory import Inventory
from ds_train.nn.reference import Reference
from ds_train.recipe.option_schema import LoraSection


@dataclass(frozen=True)
class ModelSpec:
    """All that a process needs to load the model."""

    trained: Trained
    overrides: Sequence[str]
    uses_ema: bool
    computes_loss: bool = False

    @classmethod
    def open(
        cls, path: Path, overrides: Sequence[str], ema: bool | None, lora: LoraChoice | None = None
    ) -> Self:
        if path.is_symlink() and path.name == "best":  # a run that goes on may move it
            path = path.parent / path.readlink()
        trained = Trained.open(path, overrides, wants_ema=bool(ema)).with_lora(lora or LoraChoice())
        # A command reads its samples once, in the process that runs them.
        data = trained.recipe.data.model_copy(update={"workers": 0})
        trained = replace(trained, recipe=trained.recipe.model_copy(update={"data": data}))
        return cls(trained, overrides, trained.uses_ema(ema))

    @property
    def name(self) -> str:
        return str(self.trained.path)

    @property
    def kind(self) -> str:
        return "EMA" if self.uses_ema else "exported" if self.trained.is_export else "raw"

    @property
    def lora(self) -> dict[str, Any]:
        """The flags that change its adapters, by name."""
        location, strength = self.trained.lora
        flags = {"lora": location} if location else {}
        return flags | ({"strength": strength} if strength != 1 else {})

    def open_family(self) -> Family[Any]:
        checkpoint = self.trained.checkpoint
        if self.has_reference and not (checkpoint and "reference" in checkpoint.manifest.kinds):
            raise UserError(
                f"--metric loss: {self.name} holds no reference to rank pairs by. Name a "
                "checkpoint of the preference run, or add preference=null for the usual loss."
            )
        family = load_family(self.trained.recipe, self.trained.files, self.computes_loss)
        self.trained.check_encoders(self.overrides, lambda: family)
        return family

    @property
    def has_reference(self) -> bool:
        return self.computes_loss and self.trained.recipe.preference is not None

    @property
    def unmerged_lora(self) -> LoraSection | None:
        """Beside a reference, adapters that stay apart spare a second copy of the model."""
        return self.trained.recipe.lora if self.has_reference else self.trained.quantized_lora

    def weights(self, family: Family[Any]) -> Weights:
        if self.unmerged_lora:
            return self.trained.unmerged(self.uses_ema)
        return self.trained.merged(self.uses_ema, family.published_weights).weights


def short_names(specs: Sequence[ModelSpec]) -> list[str]:
    """What tells them apart, for a table's rows or a grid's columns."""
    parts = [[part for part in Path(spec.name).parts if part != "checkpoints"] for spec in specs]
    shared = min(len(os.path.commonprefix(parts)), min(map(len, parts)) - 1)
    return [str(Path(*each[shared:])) for each in parts]


def default_device(rank: int = 0) -> torch.device:
    return torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")


class LoadedModel:
    def __init__(
        self, spec: ModelSpec, family: Family[Any], use: EncoderUse, device: torch.device
    ) -> None:
        self.family, self.device = family, device
        precision = devices.precision_alone(family.recipe.train.precision, device)
        devices.use_precision(precision)
        family.load_encoders_for(use, device, devices.encoder_dtype(precision))
        weights, dtype = spec.weights(family), devices.DTYPES[precision]
        self.module = load_model(family, weights, device, dtype, spec.unmerged_lora)
        if spec.has_reference and spec.trained.checkpoint:
            stored = spec.trained.checkpoint.read("reference")
            reference = Reference(self.module, {n: self.module.get_parameter(n) for n in stored})
            for name, values in reference.values.items():
                stored[name].read_into(values.view(-1))

    @torch.no_grad()
    def generate(self, prompts: Iterable[Prompt]) -> Iterator[Output]:
        yield from self.family.generate_share(self.module, prompts, alone)

    @torch.no_grad()
    def assess(self, samples: Iterable[Sample]) -> Iterator[Assessment | SkipSample | None]:
        self.family.start_assessing()
        waiting = iter(samples)
        while batch := list(itertools.islice(waiting, self.family.recipe.sample.batch_size)):
            yield from self.family.assess_share(self.module, batch, alone)

    @torch.no_grad()
    def losses(self, visits: Iterable[Visit]) -> Iterator[LossTotals]:
        """Of one batch after another."""
        family, settings = self.family, self.family.recipe.sample
        plans = plan_in_order(iter(visits), family.cost, settings.batch_size)
        for step in load_steps(plans, family, 0, 1, False, settings.batch_tokens):
            yield measure_loss(family, self.module, [step], self.device)


def load_model(
    family: Family[Any],
    weights: Weights,
    device: torch.device,
    dtype: torch.dtype,
    lora: LoraSection | None = None,
) -> nn.Module:
    """With `lora`, the adapters stay apart from the base, which is quantized as in training."""
    with device:
        model = build_shapes(family, lora) if lora else family.build_model()
        if lora:
            allocate(model, dtype)
    inventory = Inventory(model)
    for name, shape in inventory.shapes.items():
        if name not in weights or weights[name].shape != shape:
            raise UserError(f"the checkpoint's {name} does not fit the model. Drop the overrides.")
    for name, quantized in inventory.quantized.items():
        quantized.load(weights[name], dtype, device)
    for name, tensor in inventory.tensors.items():
        if isinstance(tensor, nn.Parameter):  # buffers keep their precision, as in training
            tensor.data = tensor.data.to(dtype)
        weights[name].read_into(tensor.data.view(-1))
    return model.eval()
