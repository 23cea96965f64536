"""Changes with which a run that is too large would fit."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ds_train.check.memory import Estimator, Need
from ds_train.errors import UserError

_OFFLOAD, _LORA = "deepspeed=zero3_offload", "lora.rank=16"
_MOST_GPUS = 1024


class Remedy(NamedTuple):
    overrides: list[str]
    need: Need


def remedies(estimator: Estimator, need: Need) -> list[Remedy]:
    """Alternatives that each fit, or else the one that comes nearest."""
    found = [_squeezed(estimator, [])]
    if not found[0].need.fits:
        bases = [] if need.on_host else [[_OFFLOAD]]
        if need.zero.recipe.lora is None:
            bases.append([_LORA])
        for base in bases:
            with suppress(UserError):  # such as a model without a layer to adapt
                found.append(_squeezed(estimator, base))
        if len(found) == 3 and not any(each.need.fits for each in found):
            found.append(_squeezed(estimator, [_LORA, _OFFLOAD]))
        found += _on_more_gpus(estimator, need)
    fitting = [each for each in found if each.need.fits]
    return fitting or [min(found, key=lambda each: each.need.on_gpu)]


def _squeezed(estimator: Estimator, base: list[str], count: int | None = None) -> Remedy:
    """Adds changes that leave the result of training as it is, until it fits."""
    best = Remedy(base, estimator.need(base, count))
    for changes in (_partitioning, _recomputing, _smaller_micro_batches):
        before = best
        for change in [] if best.need.fits else changes(best.need):
            overrides = [*before.overrides, change]
            if (need := estimator.need(overrides, count)).on_gpu < best.need.on_gpu:
                best = Remedy(overrides, need)
            if best.need.fits:
                break
    return best


def _partitioning(need: Need) -> Iterator[str]:
    zero = need.zero
    if need.gpus.count > 1 and (zero.stage < 3 or zero.hybrid_per_host):
        yield "deepspeed=zero3"


def _recomputing(need: Need) -> Iterator[str]:
    if not need.zero.recipe.train.activation_checkpointing:
        yield "train.activation_checkpointing=true"


def _smaller_micro_batches(need: Need) -> Iterator[str]:
    """Halves, from the first that would fit if activations were in proportion to tokens."""
    sizes = [each.cost.tokens for each in need.packing.largest]
    spare = need.gpus.room - need.on_gpu + need.passing.num_bytes
    hopeful = sum(sizes) * spare / max(need.passing.num_bytes, 1)
    tokens, least = sum(sizes), max(sizes, default=0)
    while tokens > least:
        tokens = max(tokens // 2, least)
        if tokens <= max(hopeful, least):
            yield f"train.micro_batch_tokens={tokens}"


def _on_more_gpus(estimator: Estimator, need: Need) -> list[Remedy]:
    count = need.gpus.count
    while (count := 2 * count) <= _MOST_GPUS:
        if (remedy := _squeezed(estimator, [], count)).need.fits:
            return [remedy]
        if remedy.need.on_gpu > 0.95 * need.on_gpu and count > 2:
            break  # what is left is not partitioned
        need = remedy.need
    return []
