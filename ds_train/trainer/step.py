"""What the ranks agree on before a step, its learning rate, and what it leaves for callbacks."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ds_train.checkpoint.format import Progress
from ds_train.data.loader import MicroBatch, Step
from ds_train.distributed.ranks import Ranks
from ds_train.family import Losses
from ds_train.nn.execution.transfer import map_leaves
from ds_train.recipe.data_schema import DataSection
from ds_train.recipe.train_schema import ScheduleSection


class Request(Enum):
    """What any one rank may ask of all. The values open the message of a stop."""

    SIGINT = "Received SIGINT"
    SIGTERM = "Received SIGTERM"
    SIGUSR1 = "Received SIGUSR1"
    SIGHUP = "Received SIGHUP"
    STOP_FILE = "Found the file STOP"
    TIME_LIMIT = "Reached run.max_minutes"
    TIMED_CHECKPOINT = None


def sum_with_requests(
    values: Sequence[float], requests: Collection[Request], ranks: Ranks
) -> tuple[list[float], list[Request]]:
    """The sums over all ranks, and what any of them requests, in one collective."""
    own = torch.tensor([*values, *(each in requests for each in Request)], dtype=torch.float64)
    summed = ranks.sum(own).tolist()
    return summed[: len(values)], list(itertools.compress(Request, summed[len(values) :]))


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
    requests: list[Request]

    @classmethod
    def of(cls, step: Step, requests: Collection[Request], ranks: Ranks) -> "StepTotals":
        """The step's one collective of our own."""
        names = list(step.micro_batches[0].counts)
        rows = [[micro.flops, *(micro.counts[n] for n in names)] for micro in step.micro_batches]
        sizes = [0] * 2 * len(step.cursors)  # each source's samples, then its tokens
        for micro in step.micro_batches:
            for source, length in zip(micro.sources, micro.tokens, strict=True):
                sizes[2 * source] += 1
                sizes[2 * source + 1] += length
        num_faulty = sum(skip.is_faulty for skip in step.skipped)
        local = [len(step.skipped), num_faulty, *map(sum, zip(*rows, strict=True)), *sizes]
        (skipped, faulty, flops, *others), agreed = sum_with_requests(local, requests, ranks)
        counts = dict(zip(names, others[: len(names)], strict=True))
        samples, tokens = ([int(n) for n in others[len(names) + k :: 2]] for k in (0, 1))
        by_source = list(zip(samples, tokens, strict=True))
        skips = int(skipped), int(faulty)
        return cls(sum(samples), sum(tokens), *skips, flops, counts, by_source, agreed)


class MicroBatchResult(NamedTuple):
    """Its tensors are detached, and still on the device: reading one waits for the GPU."""

    micro_batch: MicroBatch
    loss: Tensor
    """As it was scaled for the backward pass."""
    losses: Losses

    @classmethod
    def of(cls, micro_batch: MicroBatch, loss: Tensor, losses: Losses) -> Self:
        parts = [dict(losses.sums), dict(losses.binned), dict(losses.per_sample)]
        return cls(micro_batch, loss.detach(), Losses(*map_leaves(Tensor, Tensor.detach, parts)))


class StepResult(NamedTuple):
    step: Step
    """This rank's share, as are the `micro_batches`."""
    totals: StepTotals
    micro_batches: list[MicroBatchResult]
    """Empty if the step had nothing to learn from."""
    lr_factor: float
    was_applied: bool
    """Whether the weights were updated, which is the same on every rank."""

    def add_to(self, progress: Progress) -> None:
        totals = self.totals
        progress.step += 1
        progress.updates += self.was_applied
        progress.cursors, progress.mandatory_draws = self.step.cursors, self.step.mandatory_draws
        progress.samples += totals.samples
        progress.tokens += totals.tokens
        progress.skipped += totals.skipped
        pairs = zip(progress.by_source, totals.by_source, strict=True)
        progress.by_source = [(old[0] + new[0], old[1] + new[1]) for old, new in pairs]


def weighted(losses: Losses, micro_batch: MicroBatch, data: DataSection) -> Losses:
    """With each source's `loss_weight` in the sums. The counts stay, and so do the other parts."""
    weights = [data.sources[number].loss_weight for number in micro_batch.sources]
    if all(weight == 1 for weight in weights):
        return losses
    sums, factors = {}, torch.tensor(weights)
    for term, total in losses.sums.items():
        factors = factors.to(total.device, non_blocking=True)
        sums[term] = (losses.per_sample[term][0] * factors).sum()
    return replace(losses, sums=sums)


@contextmanager
def detecting_anomalies(micro_batch: MicroBatch, is_on: bool) -> Iterator[None]:
    if not is_on:
        yield
        return
    try:
        with torch.autograd.set_detect_anomaly(True):
            yield
    except RuntimeError as error:
        error.add_note(f"The samples: {', '.join(key for _, key in micro_batch.names)}")
        raise


def lr_factor(schedule: ScheduleSection, update: int, total: int) -> float:
    """The fraction of each part's peak learning rate for an update, counted from 0 of `total`."""
    # Rounded first, because 0.29 * 100 falls just short of 29.
    warmup = schedule.warmup_steps or int(round((schedule.warmup_ratio or 0) * total, 6))
    if update < warmup:
        return schedule.start + (1 - schedule.start) * update / warmup
    begin = max(warmup, int(round(schedule.decay_start * total, 6)))
    if schedule.kind == "constant" or update < begin:
        return 1.0
    end = int(round(schedule.decay_ratio * total, 6))
    done = min((update - begin) / max(end - begin, 1), 1.0)
    left = (1 + math.cos(math.pi * done)) / 2 if schedule.kind == "cosine" else 1 - done
    return schedule.floor + (1 - schedule.floor) * left
