"""Resolves a recipe's `auto` settings, and says why each is what it is."""

import math
from dataclasses import replace
from typing import NamedTuple

from ds_train.distributed import devices
from ds_train.distributed.choice import Choice, Recompute
from ds_train.distributed.layout.fitting import CAREFUL_TOKENS, fit_to_memory
from ds_train.distributed.layout.memory import Estimator
from ds_train.distributed.layout.speed import HOST_SECONDS_PER_BLOCK, UNKNOWN_TFLOPS
from ds_train.distributed.layout.workload import tokens_of
from ds_train.errors import UserError, first_line

# Compiling takes about three minutes, and is expected to save about a third of each step.
_MINUTES_TO_REPAY = 10
_EAGER_MFU = 0.3
_MOST_CACHED_SAMPLES, _FEWEST_VISITS = 10_000, 2


class Chosen(NamedTuple):
    choice: Choice
    reasons: list[str]


def choose(estimator: Estimator) -> Chosen:
    train = estimator.recipe.train
    tokens = CAREFUL_TOKENS if train.micro_batch_tokens == "auto" else train.micro_batch_tokens
    experts = estimator.recipe.parallel.experts
    choice = Choice(tokens, Recompute.stated(train), train.compile is True)
    choice, reasons = replace(choice, experts=1 if experts == "auto" else experts), []
    for decide in (_compiling, fit_to_memory, _around_experts, _caching, _running_alone):
        try:
            choice, own = decide(estimator, choice)
        except UserError:
            raise
        except Exception as error:  # a family's own code may not run on the meta device
            own = [f"careful settings, as the run cannot be estimated: {first_line(error)}"]
        reasons += own
    return Chosen(choice, list(dict.fromkeys(reasons)))


def _compiling(estimator: Estimator, choice: Choice) -> Chosen:
    train = estimator.recipe.train
    if train.compile != "auto" or not estimator.family.blocks:
        return Chosen(choice, [])
    if train.attention == "flex" and train.activation_checkpointing == "selective":
        why = "selective checkpointing around flex attention needs it"
    elif estimator.gpus.is_cpu or train.detect_anomaly:
        return Chosen(choice, [])
    elif (minutes := _eager_minutes(estimator)) < _MINUTES_TO_REPAY:
        return Chosen(choice, [f"not compiled: about {math.ceil(minutes)} min would not repay it"])
    else:
        length = f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:,.0f} h"
        why = f"without that, the run would take about {length}"
    return Chosen(replace(choice, compile=True), [f"compiled: {why}"])


def _eager_minutes(estimator: Estimator) -> float:
    """A step takes as long as its matmuls, or as the host takes to launch its kernels."""
    workload, gpus, family = estimator.workload, estimator.gpus, estimator.meta_family.family
    samples = workload.costliest(workload.survey.longest)
    flops = family.flops(estimator.batch(samples)) / max(tokens_of(samples), 1)
    rate = _EAGER_MFU * 1e12 * (devices.stated_tflops(gpus.name) or UNKNOWN_TFLOPS) * gpus.count
    launching = HOST_SECONDS_PER_BLOCK * estimator.num_blocks
    return workload.num_steps * max(flops * workload.tokens_per_step / rate, launching) / 60


def _around_experts(estimator: Estimator, choice: Choice) -> Chosen:
    if not choice.recompute.selective or choice.may_be_selective(estimator.recipe.train):
        return Chosen(choice, [])
    reason = "full activation checkpointing: compiled blocks that exchange tokens have no selective"
    return Chosen(replace(choice, recompute=Recompute(full=sum(choice.recompute))), [reason])


def _caching(estimator: Estimator, choice: Choice) -> Chosen:
    """Each rank keeps its own encoder cache, and a sample may go to any rank."""
    family, workload = estimator.family, estimator.workload
    gib, size = estimator.recipe.data.encoder_cache_gib, workload.planner.num_samples
    is_of_use = gib and family.has_costly_encoders and not workload.encoder_use.is_cached
    is_small = size <= _MOST_CACHED_SAMPLES
    if not (is_of_use and is_small and workload.epochs >= _FEWEST_VISITS * estimator.gpus.count):
        return Chosen(choice, [])
    why = f"{size:,} samples are seen about {workload.epochs:,.0f} times"
    reason = f"encoder outputs cached, in up to {gib:g} GiB of host memory a rank: {why}"
    return Chosen(replace(choice, caches_encoders=True), [reason])


def _running_alone(estimator: Estimator, choice: Choice) -> Chosen:
    zero = estimator.zero.named(choice.deepspeed)
    is_lowered = zero.stage_on(estimator.gpus.count) != zero.stage
    return Chosen(
        choice, ["ZeRO stage 1: a lone rank has nothing to partition"] if is_lowered else []
    )
