"""Keeps a step's figures on the device, and turns them into a logged line now and then."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from ds_train.checkpoint.format import Progress
from ds_train.data.loader import Step
from ds_train.data.samples import Skipped
from ds_train.distributed.devices import peak_flops, peak_memory_bytes
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.state import ShardedState
from ds_train.family import Losses
from ds_train.recipe.schema import Recipe
from ds_train.recipe.train_schema import Precision
from ds_train.trainer.callbacks.by_source import SourceLosses, weighted_means
from ds_train.trainer.callbacks.stages import Load, StageClock, load_figures
from ds_train.trainer.callbacks.stops import Requests


class StepTotals(NamedTuple):
    """Over all micro-batches of all ranks."""

    samples: int
    tokens: int
    skipped: int
    faulty: int
    flops: float
    counts: dict[str, float]
    by_source: list[tuple[int, int]]
    """The samples and the tokens of each."""
    requests: Requests

    @classmethod
    def of(cls, step: Step, requests: Requests, ranks: Ranks) -> "StepTotals":
        """The step's one collective of our own."""
        names = list(step.micro_batches[0].counts)
        rows = [[micro.flops, *(micro.counts[n] for n in names)] for micro in step.micro_batches]
        sizes = [0] * 2 * len(step.cursors)  # each source's samples, then its tokens
        for micro in step.micro_batches:
            for source, length in zip(micro.sources, micro.tokens, strict=True):
                sizes[2 * source] += 1
                sizes[2 * source + 1] += length
        faulty = sum(skip.is_faulty for skip in step.skipped)
        local = [len(step.skipped), faulty, *map(sum, zip(*rows, strict=True)), *sizes]
        summed = ranks.sum(torch.tensor([*requests, *local], dtype=torch.float64)).tolist()
        requests = Requests(*summed[: len(requests)])
        skipped, faulty, flops, *others = summed[len(requests) :]
        counts = dict(zip(names, others[: len(names)], strict=True))
        samples, tokens = ([int(n) for n in others[len(names) + k :: 2]] for k in (0, 1))
        by_source = list(zip(samples, tokens, strict=True))
        skips = int(skipped), int(faulty)
        return cls(sum(samples), sum(tokens), *skips, flops, counts, by_source, requests)

    def add_to(self, progress: Progress) -> None:
        if not progress.by_source:  # also in a checkpoint that has only the totals
            is_alone = len(self.by_source) == 1
            so_far = (progress.samples, progress.tokens) if is_alone else (0, 0)
            progress.by_source = [so_far] * len(self.by_source)
        pairs = zip(progress.by_source, self.by_source, strict=True)
        progress.by_source = [(old[0] + new[0], old[1] + new[1]) for old, new in pairs]
        progress.samples += self.samples
        progress.tokens += self.tokens
        progress.skipped += self.skipped


@dataclass
class _Window:
    """Since the last logged line."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    flops: float = 0.0
    data_wait: float = 0.0
    own_tokens: list[int] = field(default_factory=list)
    own_flops: list[float] = field(default_factory=list)
    binned: dict[str, Tensor] = field(default_factory=dict)
    skipped: list[tuple[int, Skipped]] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)


def _flops_share(recipe: Recipe, state: ShardedState) -> float:
    """A third of what a family counts is the weights' gradients, most of which LoRA leaves out."""
    sizes = {name: math.prod(shape) for name, shape in state.shapes.items()}
    trained = sum(sizes[name] for name in state.trained) / sum(sizes.values())
    return (2 + trained) / 3 if recipe.lora else 1.0


class Meter:
    def __init__(
        self,
        recipe: Recipe,
        state: ShardedState,
        ranks: Ranks,
        precision: Precision,
        by_source: SourceLosses,
    ) -> None:
        self._ranks, self._flops_share = ranks, _flops_share(recipe, state)
        self._clock = StageClock(ranks.device)
        self.stage = self._clock.stage
        self._by_source = by_source
        stated_peak = (recipe.log.peak_tflops or 0) * 1e12
        self._peak_flops = (stated_peak or peak_flops(ranks.device, precision)) * ranks.count
        self._window = _Window()
        self._sums: dict[str, Tensor] = {}
        self._counts: Mapping[str, float] = {}
        self._weights: Mapping[str, float] = {}

    def timing_waits(self, steps: Iterator[Step]) -> Iterator[Step]:
        self._window.started = asked = time.perf_counter()
        for step in steps:
            self._window.data_wait += time.perf_counter() - asked
            yield step
            asked = time.perf_counter()

    @contextmanager
    def paused(self, name: str) -> Iterator[None]:
        """Leaves the time of checkpoints, validation and previews out of the throughput."""
        started = time.perf_counter()
        with record_function(name):
            yield
        self._window.started += time.perf_counter() - started

    def begin_step(
        self, number: int, step: Step, totals: StepTotals, weights: Mapping[str, float]
    ) -> None:
        self._sums, self._counts, self._weights = {}, totals.counts, weights
        self._window.steps += 1
        self._window.samples += totals.samples
        self._window.tokens += totals.tokens
        self._window.flops += totals.flops * self._flops_share
        self._window.own_tokens.append(sum(sum(micro.tokens) for micro in step.micro_batches))
        self._window.own_flops.append(sum(micro.flops for micro in step.micro_batches))
        self._window.skipped += [(number, skip) for skip in step.skipped]

    @property
    def unlogged_skips(self) -> list[tuple[int, Skipped]]:
        """This rank's, with their steps."""
        return list(self._window.skipped)

    def add(self, losses: Losses, sources: Sequence[int]) -> None:
        self._by_source.add(losses.per_sample, sources)
        for held, new in ((self._sums, losses.sums), (self._window.binned, losses.binned)):
            for name, value in new.items():
                held[name] = value.detach().double() + held.get(name, 0.0)

    def collect(self) -> tuple[dict[str, float], list[tuple[int, Skipped]]]:
        """The last step's losses, and the window's rates and skipped samples. Collective."""
        window, ranks = self._window, self._ranks
        sums = ranks.sum(torch.stack(list(self._sums.values()))).tolist() if self._sums else []
        line = weighted_means(dict(zip(self._sums, sums, strict=True)), self._counts, self._weights)
        line |= self._by_source.collect(ranks)
        for name, bins in window.binned.items():
            for number, (total, count) in enumerate(ranks.sum(bins).T.tolist()):
                if count:
                    line[f"{name}/{number:02d}"] = total / count

        load = Load(self._clock.collect(), window.own_tokens, window.own_flops)
        mine = (window.data_wait, peak_memory_bytes(ranks.device), window.skipped, load)
        waits, memory, skipped, loads = zip(*ranks.gather(mine), strict=True)
        seconds = time.perf_counter() - window.started
        line |= {
            "step_seconds": seconds / window.steps,
            "data_wait_seconds": max(waits) / window.steps,
            "samples_per_second": window.samples / seconds,
            "tokens_per_second": window.tokens / seconds,
            "mfu": window.flops / seconds / self._peak_flops,
            "peak_memory_gib": max(memory) / 2**30,
        } | load_figures(loads)
        self._window = _Window()
        return line, sorted(skip for of_rank in skipped for skip in of_rank)
