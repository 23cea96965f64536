"""The plain PyTorch loop that every baseline runs.

python -m benchmarks.speed.baselines.NAME RECIPE FOLDER

A baseline takes from ds_train which samples make a step, and each one decoded with its random
choices, so that both sides compute the same loss. From the batch on, nothing is shared.
"""

import itertools
import json
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ds_train.checkpoint.weights import renamed
from ds_train.data import loader
from ds_train.data.dataset import open_sources
from ds_train.data.planner import Planner, StepPlan
from ds_train.distributed import devices
from ds_train.families import load_family, load_recipe
from ds_train.nn.execution.transfer import to_device
from ds_train.processes import end_with_parent
from ds_train.trainer.start.weights import initial_weights

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Step(NamedTuple):
    batch: Any
    samples: int
    tokens: int
    """Without padding, as ds_train counts them."""


class Baseline(Dataset[Step], ABC):
    model: nn.Module
    """In fp32 on the device."""

    def __init__(self, family: Any) -> None:
        self.family, self.recipe = family, family.recipe
        self.dtype = devices.DTYPES[self.recipe.train.precision]

    @abstractmethod
    def collate(self, examples: list[Any]) -> Any:
        """Runs in a loader process."""

    @abstractmethod
    def losses(self, batch: Any) -> Iterator[Tensor]:
        """Each micro-batch's share of the step's loss."""

    def __getitem__(self, plan: StepPlan) -> Step:
        examples = [self.family.encode(visit.read()) for visit in plan.visits]
        return Step(self.collate(examples), len(examples), sum(cost.tokens for cost in plan.costs))

    def steps(self) -> Iterable[Step]:
        return DataLoader(
            self,
            batch_size=None,
            sampler=plans_of(self.family),
            num_workers=self.recipe.data.workers,
            worker_init_fn=end_with_parent,
            pin_memory=DEVICE.type == "cuda",
        )

    def start_from_our_weights(self, renaming: Mapping[str, str]) -> None:
        """Those that `ds-train train` draws from the recipe's seed."""
        with torch.device("meta"):
            ours = self.family.build_model()
        shapes = {name: tuple(value.shape) for name, value in ours.named_parameters()}
        weights = renamed(initial_weights(self.family, None, shapes, shapes).weights, renaming)
        for name, parameter in self.model.named_parameters():
            parameter.data.copy_(weights.pop(name).read())
        assert not weights, f"the baseline lacks {sorted(weights)}"


class Updater:
    """Fused AdamW, clipping and the EMA, on fp32 weights. In bf16, the model holds a rounded copy
    of them, as under FSDP's mixed precision."""

    def __init__(self, model: nn.Module, recipe: Any, dtype: torch.dtype) -> None:
        self.recipe, settings = recipe, recipe.optimizer
        self.trained = [each for each in model.parameters() if each.requires_grad]
        self.is_mixed = dtype != torch.float32
        self.weights = [each.detach() for each in self.trained]
        if self.is_mixed:
            for parameter in model.parameters():  # buffers, such as RoPE's frequencies, stay fp32
                parameter.data = parameter.data.to(dtype)
        self.average = [each.clone() for each in self.weights] if recipe.ema.decay else []
        self.optimizer = torch.optim.AdamW(
            self.weights,
            settings.lr,
            settings.betas,
            settings.eps,
            settings.weight_decay,
            fused=True,
        )

    @torch.no_grad()
    def step(self) -> Tensor:
        for weight, parameter in zip(self.weights, self.trained, strict=True):
            is_idle = parameter.grad is None  # a zero keeps AdamW's step counts alike, as FSDP's
            weight.grad = torch.zeros_like(weight) if is_idle else parameter.grad.float()
            parameter.grad = None
        norm = nn.utils.clip_grad_norm_(self.weights, self.recipe.optimizer.clip, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.is_mixed:
            torch._foreach_copy_(self.trained, self.weights)
        if self.average:
            torch._foreach_lerp_(self.average, self.weights, 1 - self.recipe.ema.decay)
        return norm


class Log:
    """Writes the lines of a run's metrics.jsonl."""

    def __init__(self, folder: str) -> None:
        self.file, self.last = Path(folder, "metrics.jsonl"), time.perf_counter()
        self.file.parent.mkdir()

    def add_step(self, samples: int, tokens: int, loss: Tensor, norm: Tensor) -> None:
        memory = devices.peak_memory_bytes(DEVICE) / 2**30
        self.add(samples, tokens, loss=loss.item(), grad_norm=norm.item(), peak_memory_gib=memory)

    def add(self, samples: int, tokens: int = 0, **figures: float) -> None:
        seconds = (now := time.perf_counter()) - self.last
        self.last = now
        rates = {"samples_per_second": samples / seconds, "tokens_per_second": tokens / seconds}
        with self.file.open("a") as file:
            print(json.dumps(figures | rates | {"step_seconds": seconds}), file=file)


def plans_of(family: Any) -> Iterator[StepPlan]:
    recipe = family.recipe
    sources = open_sources(recipe.data, measurer=family)
    planner = Planner(recipe, sources, family.cost)
    return itertools.islice(planner.steps(planner.start), recipe.train.steps)


def our_steps(family: Any, rank: int = 0, num_ranks: int = 1) -> Iterator[loader.Step]:
    """A rank's micro-batches, from ds_train's loader."""
    pin_memory, limit = DEVICE.type == "cuda", family.recipe.train.micro_batch_tokens
    return loader.load_steps(plans_of(family), family, rank, num_ranks, pin_memory, limit)


def set_up(recipe_file: str) -> Any:
    """Returns the recipe. A baseline gets our choice of kernels: without it, cuDNN's SDPA would
    build a plan for each new shape."""
    recipe = load_recipe(recipe_file, [])
    devices.use_precision(recipe.train.precision)
    return recipe


def train(kind: type[Baseline]) -> None:
    recipe_file, folder = sys.argv[1:]
    baseline = kind(load_family(recipe := set_up(recipe_file)))
    updater, log = Updater(baseline.model.train(), recipe, baseline.dtype), Log(folder)
    for batch, samples, tokens in baseline.steps():
        total = torch.zeros((), device=DEVICE)
        for loss in baseline.losses(to_device(batch, DEVICE)):
            loss.backward()
            total += loss.detach()
        norm = updater.step()
        log.add_step(samples, tokens, total, norm)
