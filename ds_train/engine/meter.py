"""Keeps a step's figures on the device, and turns them into a logged line now and then."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ds_train.data.loader import Step
from ds_train.data.samples import Skipped
from ds_train.engine.devices import peak_memory_bytes
from ds_train.engine.ranks import Ranks
from ds_train.family import Losses


class StepTotals(NamedTuple):
    """Over all micro-batches of all ranks."""

    samples: int
    tokens: int
    skipped: int
    flops: float
    counts: dict[str, float]

    @classmethod
    def of(cls, step: Step, ranks: Ranks) -> "StepTotals":
        """The step's one collective of our own."""
        names = list(step.micro_batches[0].counts)
        rows = [
            [micro.num_samples, micro.num_tokens, micro.flops, *(micro.counts[n] for n in names)]
            for micro in step.micro_batches
        ]
        local = torch.tensor(
            [len(step.skipped), *map(sum, zip(*rows, strict=True))], dtype=torch.float64
        )
        skipped, samples, tokens, flops, *counts = ranks.sum(local).tolist()
        named_counts = dict(zip(names, counts, strict=True))
        return cls(int(samples), int(tokens), int(skipped), flops, named_counts)


@dataclass
class _Window:
    """Since the last logged line."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    flops: float = 0.0
    data_wait: float = 0.0
    binned: dict[str, Tensor] = field(default_factory=dict)
    skipped: list[tuple[int, Skipped]] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)


class Meter:
    def __init__(self, ranks: Ranks, peak_flops: float) -> None:
        self._ranks = ranks
        self._peak_flops = peak_flops * ranks.count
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
    def paused(self) -> Iterator[None]:
        """Leaves the time of checkpoints and previews out of the throughput."""
        started = time.perf_counter()
        yield
        self._window.started += time.perf_counter() - started

    def begin_step(
        self, number: int, step: Step, totals: StepTotals, weights: Mapping[str, float]
    ) -> None:
        self._sums, self._counts, self._weights = {}, totals.counts, weights
        self._window.steps += 1
        self._window.samples += totals.samples
        self._window.tokens += totals.tokens
        self._window.flops += totals.flops
        self._window.skipped += [(number, skip) for skip in step.skipped]

    def add(self, losses: Losses) -> None:
        for held, new in ((self._sums, losses.sums), (self._window.binned, losses.binned)):
            for name, value in new.items():
                held[name] = value.detach().double() + held.get(name, 0.0)

    def collect(self) -> tuple[dict[str, float], list[tuple[int, Skipped]]]:
        """The last step's losses, and the window's rates and skipped samples. Collective."""
        window, ranks = self._window, self._ranks
        sums = ranks.sum(torch.stack(list(self._sums.values()))).tolist() if self._sums else []
        means = {
            name: total / self._counts[name]
            for name, total in zip(self._sums, sums, strict=True)
            if self._counts[name]
        }
        terms = [self._weights[name] * mean for name, mean in means.items()]
        line = {"loss": sum(terms) if terms else math.nan}
        line |= {f"loss/{name}": mean for name, mean in means.items()}
        for name, bins in window.binned.items():
            for number, (total, count) in enumerate(ranks.sum(bins).T.tolist()):
                if count:
                    line[f"{name}/{number:02d}"] = total / count

        mine = (window.data_wait, peak_memory_bytes(ranks.device), window.skipped)
        waits, memory, skipped = zip(*ranks.gather(mine), strict=True)
        seconds = time.perf_counter() - window.started
        line |= {
            "step_seconds": seconds / window.steps,
            "data_wait_seconds": max(waits) / window.steps,
            "samples_per_second": window.samples / seconds,
            "tokens_per_second": window.tokens / seconds,
            "mfu": window.flops / seconds / self._peak_flops,
            "peak_memory_gib": max(memory) / 2**30,
        }
        self._window = _Window()
        return line, sorted(skip for of_rank in skipped for skip in of_rank)
