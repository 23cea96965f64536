"""Turns planned steps into this rank's micro-batches, ahead of time in worker processes."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ds_train.data.binpack import bin_pack
from ds_train.data.handover import AsArray, Handover, allow_many_files
from ds_train.data.planner import Cursors, StepPlan
from ds_train.data.samples import Cost, Sample, Skipped, Visit
from ds_train.data.workers import LoaderProcesses
from ds_train.errors import SkipSample, UserError
from ds_train.nn.attention.packed import SDPA, Kernels
from ds_train.nn.execution.transfer import map_leaves
from ds_train.processes import end_with_parent, usable_cores
from ds_train.recipe.schema import Recipe

Job = list[tuple[Visit, Cost]]
_STEPS_PLANNED_AHEAD = 8


class Collator(Protocol):
    """The part of a family that runs in a loader process."""

    @property
    def recipe(self) -> Recipe: ...

    def encode(self, sample: Sample) -> Any: ...

    def collate(self, samples: Sequence[Any]) -> Any: ...

    def counts(self, batch: Any) -> Mapping[str, float]: ...

    def flops(self, batch: Any) -> float: ...

    def samples_of_rows(self, batch: Any) -> Mapping[str, Tensor]: ...


class MicroBatch(NamedTuple):
    batch: Any
    counts: Mapping[str, float]
    sources: list[int]
    """Of each sample, in the order in which they were collated."""
    tokens: list[int]
    flops: float
    skipped: list[Skipped]
    names: list[tuple[str, str]]
    """Each sample's shard and key."""
    entropies: Sequence[tuple[int, ...]] = ()
    samples_of_rows: Mapping[str, Tensor] = {}
    """These two only for LoRA dropout."""


@dataclass(frozen=True)
class Step:
    """One rank's share of a step."""

    micro_batches: list[MicroBatch]
    skipped: list[Skipped]
    cursors: Cursors
    mandatory_draws: int


class _Builder(Dataset[MicroBatch | UserError]):
    def __init__(self, family: Collator, kernels: Kernels) -> None:
        self.family, self.kernels = family, kernels

    def __getitem__(self, job: Job) -> MicroBatch | UserError:
        encoded, sources, tokens, skipped, names, entropies = [], [], [], [], [], []
        for visit, cost in job:
            try:
                encoded.append(self.family.encode(visit.read()))
                sources.append(visit.source)
                tokens.append(cost.tokens)
                names.append((str(visit.shard), visit.key))
                entropies.append(visit.entropy)
            except SkipSample as reason:
                skipped.append(Skipped.of(visit, reason))
            except UserError as error:
                return error  # if raised here, the DataLoader would put a traceback in its message
        batch = self.kernels.applied_to(self.family.collate(encoded))
        counts, flops = self.family.counts(batch), self.family.flops(batch)
        built = MicroBatch(batch, counts, sources, tokens, flops, skipped, names)
        if not ((lora := self.family.recipe.lora) and lora.dropout):
            return built
        rows = self.family.samples_of_rows(batch)
        return built._replace(entropies=entropies, samples_of_rows=rows)


class _Share(NamedTuple):
    """What a rank needs of a step's plan."""

    jobs: list[Job]
    skipped: list[Skipped]
    cursors: Cursors
    mandatory_draws: int


class _Planning(IterableDataset[_Share | UserError]):
    def __init__(self, shares: Iterator[_Share]) -> None:
        self.shares = shares

    def __iter__(self) -> Iterator[_Share | UserError]:
        try:
            yield from self.shares
        except UserError as error:
            yield error  # if raised here, the DataLoader would put a traceback in its message


def load_steps(
    plans: Iterator[StepPlan],
    family: Collator,
    rank: int,
    num_ranks: int,
    pin_memory: bool,
    micro_batch_tokens: int,
    kernels: Kernels = SDPA,
    plans_ahead: bool = False,
) -> Iterator[Step]:
    """The workers are forked at once, and not when the first step is asked for.

    With `plans_ahead`, one more process plans: a step for a thousand ranks takes about a second.
    """

    def share_of(plan: StepPlan) -> _Share:
        max_tiles = family.recipe.train.micro_batch_tiles
        mine = bin_pack(plan.costs, num_ranks, micro_batch_tokens, max_tiles)[rank]
        jobs = [[(plan.visits[i], plan.costs[i]) for i in samples] for samples in mine]
        return _Share(jobs, plan.skipped if rank == 0 else [], plan.cursors, plan.mandatory_draws)

    planning = _Planning(map(share_of, plans))
    processes = LoaderProcesses()
    shares = processes.start(_in_the_background(planning)) if plans_ahead else iter(planning)
    with processes.watched():
        if (first := next(shares, None)) is None:
            return iter(())
    if isinstance(first, UserError):
        raise first
    for_workers, for_training = itertools.tee(itertools.chain([first], shares))
    workers = min(family.recipe.data.workers, usable_cores())
    allow_many_files()
    loader = DataLoader(
        _Builder(family, kernels),
        batch_size=None,
        sampler=(job for share in for_workers if isinstance(share, _Share) for job in share.jobs),
        collate_fn=_for_the_rank if workers else partial(map_leaves, Tensor, Tensor.detach),
        num_workers=workers,
        worker_init_fn=end_with_parent,
        # A step's denominators need all its micro-batches, so a whole step is loaded ahead.
        prefetch_factor=math.ceil(len(first.jobs) / workers) + 1 if workers else None,
        pin_memory=pin_memory,
    )
    return processes.watching(_in_steps(processes.start(loader), for_training))


def _for_the_rank(result: Any) -> Handover:
    return Handover(map_leaves(Tensor, AsArray, result))


def _in_the_background(planning: _Planning) -> DataLoader[Any]:
    return DataLoader(
        planning,
        batch_size=None,
        collate_fn=_as_it_is,
        num_workers=1,
        worker_init_fn=end_with_parent,
        prefetch_factor=_STEPS_PLANNED_AHEAD,
        generator=torch.Generator(),  # or it would draw from the global one
    )


def _as_it_is(share: Any) -> Any:
    return share


def _in_steps(
    built: Iterator[MicroBatch | UserError], shares: Iterator[_Share | UserError]
) -> Iterator[Step]:
    for share in shares:
        if isinstance(share, UserError):
            raise share
        micro_batches = []
        for result in itertools.islice(built, len(share.jobs)):
            if isinstance(result, UserError):
                raise result
            micro_batches.append(result)
        skipped = [skip for micro_batch in micro_batches for skip in micro_batch.skipped]
        yield Step(micro_batches, share.skipped + skipped, share.cursors, share.mandatory_draws)
