"""The bytes that one GPU sends in a step. benchmarks.cluster checks them against the engine."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ds_train.distributed.layout.hardware import Hardware
from ds_train.distributed.layout.meta_model import Weight
from ds_train.distributed.layout.state import ZeroState

_LINK_EFFICIENCY = 0.8
Purpose = Literal["gathered", "reduced", "exchanged", "offloaded"]


class Flow(NamedTuple):
    purpose: Purpose
    num_bytes: float
    seconds: float


def zero_flows(
    weights: Sequence[Weight],
    config: Mapping[str, Any],
    gpus: Hardware,
    micro_batches: float,
    has_reference: bool,
) -> Iterator[Flow]:
    """`config` is what DeepSpeed would be given."""
    state = ZeroState(weights, config, gpus.count)
    zero, staying = state.settings, state.staying_units()
    hybrid = zero.get("zero_hpz_partition_size", 1)
    all_persist = all(map(state.is_persistent, weights))
    for weight in weights:
        holders, local = weight.holders(gpus.count), weight.holders(gpus.per_host)
        gathers: float = weight.is_trained  # after the update
        if state.stage == 3 and not state.is_persistent(weight):
            gathers = micro_batches * (1 if weight.unit in staying else 2)
        if state.stage == 3 and has_reference and (weight.is_trained or not all_persist):
            # They are released before the reference's forward pass, and again after it.
            gathers = 2 * micro_batches if state.is_persistent(weight) else gathers + micro_batches
        if state.offloads_weights:
            yield _over_pcie(gathers * weight.num_bytes / holders, gpus)
        if hybrid > 1:  # all but the first after a change of its values are within the host
            changes = weight.is_trained * (2 * micro_batches if has_reference else 1)
            within, gathers = gathers - changes, changes
            yield _ring("gathered", within * weight.num_bytes, hybrid, hybrid, gpus)
        yield _ring("gathered", gathers * weight.num_bytes, holders, local, gpus)
        if not weight.is_trained:
            continue
        gradient = weight.numel * state.gradient_size
        reductions = 1 if state.stage == 1 else micro_batches
        passes = 2 if state.all_reduces else 1
        yield _ring("reduced", passes * reductions * gradient, holders, local, gpus)
        if state.offloads_optimizer:  # a sum on the host is fetched, added to, and sent back
            yield _over_pcie(2 * reductions * gradient / holders, gpus)


def expert_flow(num_bytes: float, size: int, gpus: Hardware) -> Flow:
    """`num_bytes` are those of a rank's rows, of which some stay with it."""
    beside = min(size, gpus.per_host)
    seconds = max(
        num_bytes * (beside - 1) / size / _rate(gpus.links.gpu),
        num_bytes * (size - beside) / size / _rate(gpus.links.network),
    )
    return Flow("exchanged", num_bytes * (size - 1) / size, seconds)


def _ring(purpose: Purpose, whole: float, ranks: int, on_a_host: int, gpus: Hardware) -> Flow:
    """Between hosts, a collective uses the network cards of all its ranks on a host together."""
    speed = gpus.links.gpu if on_a_host > 1 else float("inf")
    if ranks > on_a_host:
        speed = min(speed, on_a_host * gpus.links.network)
    sent = whole * (ranks - 1) / ranks
    return Flow(purpose, sent, sent / _rate(speed))


def _over_pcie(num_bytes: float, gpus: Hardware) -> Flow:
    return Flow("offloaded", num_bytes, num_bytes / _rate(gpus.links.pcie))


def _rate(gb_per_second: float) -> float:
    return _LINK_EFFICIENCY * gb_per_second * 1e9
