"""Overrides with which a run that is too large would fit, or one that is slow would be faster."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ds_train.distributed.choice import Recompute
from ds_train.distributed.layout.auto import choose
from ds_train.distributed.layout.fitting import CLEAR_GAIN
from ds_train.distributed.layout.hardware import GIB, USABLE, in_bytes
from ds_train.distributed.layout.memory import Estimator, MemoryEstimate
from ds_train.distributed.layout.speed import Prediction, predict
from ds_train.errors import UserError

_OFFLOAD, _LORA = "deepspeed=zero3_offload", "lora.rank=16"
_RECOMPUTE, _TOKENS = "train.activation_checkpointing=true", "train.micro_batch_tokens={}"
_QUANTIZE = "lora.quantize=nf4"
_MOST_GPUS = 1024
_OF_THE_LAYOUT = (
    *("deepspeed", "parallel.experts"),
    *("train.micro_batch_tokens", "train.activation_checkpointing"),
)


class Remedy(NamedTuple):
    overrides: list[str]
    need: MemoryEstimate

    @property
    def outcome(self) -> str:
        need = self.need
        host = f", and {in_bytes(need.on_host)} on each host" if need.offloaded else ""
        return f"{in_bytes(need.on_gpu)} per {'rank' if need.gpus.is_cpu else 'GPU'}{host}"


class Recommendation(NamedTuple):
    remedy: Remedy
    speed: Prediction


def recommend(
    estimator: Estimator, need: MemoryEstimate, speed: Prediction
) -> Recommendation | None:
    """The fastest layout that fits, unless the recipe's own is about as fast."""

    def judged(overrides: Sequence[str]) -> Recommendation | None:
        remedy = _tried(estimator, overrides, None)
        if not (remedy.need.fits and remedy.need.fits_host):
            return None
        other = predict(estimator, remedy.need)
        is_faster = speed.seconds >= CLEAR_GAIN * other.seconds
        return Recommendation(remedy, other) if is_faster or not is_sound else None

    is_sound = need.fits and need.fits_host
    # A bundled config would not have the precision that the recipe's own may ask for.
    is_own = estimator.varied(["deepspeed=auto"]).precision != estimator.precision
    kept = [f"train.precision={estimator.precision}"] if is_own else []
    if (found := judged([*(f"{key}=auto" for key in _OF_THE_LAYOUT), *kept])) is None:
        return None
    best = found.remedy.need.choice
    recomputes = {Recompute(): "false", Recompute(full=estimator.num_blocks): "true"}
    values = best.deepspeed, best.experts, best.micro_batch_tokens
    stated = zip(_OF_THE_LAYOUT, (*values, recomputes.get(best.recompute, "auto")), strict=True)
    overrides = [f"{key}={value}" for key, value in stated]
    if estimator.recipe.parallel.experts == best.experts == 1:
        overrides.remove("parallel.experts=1")
    return judged([*overrides, *kept]) or found


def remedies(estimator: Estimator, need: MemoryEstimate) -> list[Remedy]:
    """Alternatives that each fit, or else the one that comes nearest."""
    if need.fits:  # the GPUs, but not the host
        return _on_more_gpus(estimator, need)
    found = [_squeezed(estimator, [])]
    if not found[0].need.fits:
        bases = [] if need.offloaded else [[_OFFLOAD]]
        adapters = [] if need.zero.recipe.lora else [_LORA]
        for base in [*bases, adapters] if adapters else bases:
            with suppress(UserError):  # such as a model without a layer to adapt
                found.append(_squeezed(estimator, base))
        has_adapted = bool(found[-1].need.zero.recipe.lora)
        if has_adapted and (found[-1].need.offloaded or not found[-1].need.fits):
            found.append(_squeezed(estimator, [*adapters, _QUANTIZE]))
        if adapters and has_adapted and not any(each.need.fits for each in found):
            found.append(_squeezed(estimator, [_LORA, _OFFLOAD]))
        found += _on_more_gpus(estimator, need)
    fitting = [each for each in found if each.need.fits]
    if estimator.gpus.host_gib:
        fitting = [each for each in fitting if each.need.fits_host]
    return fitting or [min(found, key=lambda each: each.need.on_gpu)]


def after_running_out(estimator: Estimator, need: MemoryEstimate) -> Iterator[str]:
    """Ever leaner alternatives for a run that has proved too large. None alters its results.

    Its estimate may have been too low, so they aim to halve its activations at least.
    """
    recipe, gpus, choice = estimator.recipe, need.gpus, need.choice
    gib = min(gpus.room, need.on_gpu - need.passing.num_bytes / 2) / USABLE / GIB
    budget, pinned = f"train.memory_gib={gib:.3g}", []
    # What is left to `auto` would take up the memory that the other changes free.
    if recipe.train.activation_checkpointing == "auto":
        pinned.append(f"train.activation_checkpointing={str(any(choice.recompute)).lower()}")
    if recipe.train.micro_batch_tokens == "auto":
        pinned.append(_TOKENS.format(choice.micro_batch_tokens))
    needs_budget = recipe.deepspeed == "auto" or estimator.zero.may_keep_gathered(gpus.count)
    least = [_RECOMPUTE, _TOKENS.format(max(estimator.workload.survey.longest, 1))]
    bases = [pinned, least] + ([] if gpus.is_cpu or need.offloaded else [[*least, _OFFLOAD]])

    to_beat = min(need.on_gpu, gpus.room)
    for base in bases:
        remedy = _squeezed(estimator, [*base, budget])
        if remedy.need.on_gpu < to_beat:
            to_beat = remedy.need.on_gpu
            words = [each for each in remedy.overrides if needs_budget or each != budget]
            yield f"{shlex.join(words)}  (about {remedy.outcome})"
    if to_beat == gpus.room and not gpus.is_cpu:
        for remedy in _on_more_gpus(estimator, need):
            words = [*remedy.overrides, f"on {remedy.need.gpus.count} GPUs"]
            yield f"{' '.join(words)}  (about {remedy.outcome})"


def _tried(estimator: Estimator, overrides: Sequence[str], count: int | None) -> Remedy:
    latest = list({each.partition("=")[0]: each for each in overrides}.values())
    varied = estimator.varied(latest, count)
    return Remedy(latest, varied.need(choose(varied).choice))


def _squeezed(estimator: Estimator, base: list[str], count: int | None = None) -> Remedy:
    """Adds changes that leave the result of training as it is, until it fits."""
    best = _tried(estimator, base, count)
    for changes in (_partitioning, _recomputing, _smaller_micro_batches):
        before = best
        for change in [] if best.need.fits else changes(best.need):
            tried = _tried(estimator, [*before.overrides, change], count)
            best = min(best, tried, key=lambda each: each.need.on_gpu)
            if best.need.fits:
                break
    return best


def _partitioning(need: MemoryEstimate) -> Iterator[str]:
    zero = need.zero
    if need.gpus.count > 1 and (zero.stage < 3 or zero.hybrid_per_host):
        yield "deepspeed=zero3"


def _recomputing(need: MemoryEstimate) -> Iterator[str]:
    if need.zero.recipe.train.activation_checkpointing in (False, "selective"):
        yield _RECOMPUTE


def _smaller_micro_batches(need: MemoryEstimate) -> Iterator[str]:
    """Halves, from the first that would fit if activations were in proportion to tokens."""
    tokens, least = need.tokens, max((each.cost.tokens for each in need.largest), default=0)
    while tokens > least:
        tokens = max(tokens // 2, least)
        if tokens <= max(need.fitting_tokens, least):
            yield _TOKENS.format(tokens)


def _on_more_gpus(estimator: Estimator, need: MemoryEstimate) -> list[Remedy]:
    count = need.gpus.count
    while (count := 2 * count) <= _MOST_GPUS:
        remedy = _squeezed(estimator, [], count)
        if remedy.need.fits and (remedy.need.fits_host or not remedy.need.offloaded):
            return [remedy]
        now, before = (each.on_gpu + each.offloaded for each in (remedy.need, need))
        if now > 0.95 * before and count > 2:
            break  # what is left is not partitioned
        need = remedy.need
    return []
