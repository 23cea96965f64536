"""Runs steps as the trainer does, on an engine whose other ranks are not there."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.counts.kernels import operators_of
from benchmarks.counts.plan import Plan
from ds_train.checkpoint.weights import LazyTensor
from ds_train.distributed.choice import Choice
from ds_train.distributed.engine import build_engine
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.state import ShardedState
from ds_train.family import Family
from ds_train.nn.execution.transfer import to_device

from .meter import Meter


class Measured(NamedTuple):
    sent: dict[str, float]
    flops: float
    """Of the matmuls, without attention's."""
    peak: int
    calls: int
    seconds: float


def stepper(
    family: Family[Any],
    config: dict[str, Any],
    choice: Choice,
    ranks: Ranks,
    batches: Sequence[Any],
) -> Callable[[], None]:
    with contextlib.redirect_stdout(None):  # one of DeepSpeed's optimizers prints as it starts
        engine = build_engine(family, config, choice)
    recipe = family.recipe
    state = ShardedState(engine, ranks, recipe.ema.decay, recipe.preference is not None)

    if ranks.device.type != "meta":  # or whatever the memory held could overflow
        shapes = state.shapes.items()
        state.load("weights", {n: LazyTensor.of(s, partial(torch.zeros, s)) for n, s in shapes})

    def step() -> None:
        for batch in batches:
            with torch.no_grad():
                inputs = family.prepare(to_device(batch, ranks.device))
            engine.backward(sum(family.losses(engine, inputs).sums.values()), scale_wrt_gas=False)
        engine.step()
        assert engine.was_step_applied()
        with state.updates.updating():
            state.update_ema()

    return step


def measure(plan: Plan, ranks: Ranks, micro_batches: int) -> Measured:
    """The second step, as the first neither prefetches weights nor keeps any for its backward pass.

    Each micro-batch is the one whose memory `check` counts.
    """
    estimator, need = plan.estimator, plan.need
    choice, family = need.choice, estimator.meta_family.family
    config = need.zero.for_deepspeed("bf16", ranks.count, ranks.per_host, choice.keeps_gathered)
    batches = [estimator.batch(need.largest)] * micro_batches
    with operators_of("cuda"), Meter() as meter:
        step = stepper(family, config, choice, ranks, batches)
        step()
        meter.reset()
        started = time.process_time()
        step()
        seconds = time.process_time() - started
    encoders = sum(
        item.num_bytes for item in need.items if item.name in estimator.meta_family.encoders
    )
    return Measured(dict(meter.sent), meter.flops, meter.peak + encoders, meter.calls, seconds)
