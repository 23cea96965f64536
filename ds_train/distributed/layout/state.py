"""The bytes that ZeRO keeps for a model on one rank. benchmarks.memory.estimate checks them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ds_train.distributed.layout.meta_model import Weight
from ds_train.recipe.zero.config import is_offloaded

_FP32 = 4
# DeepSpeed's own, in elements.
_DEFAULTS = {
    "sub_group_size": 10**9,
    "stage3_prefetch_bucket_size": 5 * 10**7,
    "stage3_param_persistence_threshold": 10**5,
    "stage3_max_live_parameters": 10**9,
    "stage3_max_reuse_distance": 10**9,
}


class Item(NamedTuple):
    name: str
    num_bytes: int
    is_offloaded: bool = False


class ZeroState:
    def __init__(self, weights: Sequence[Weight], config: Mapping[str, Any], ranks: int) -> None:
        """`config` is what DeepSpeed would be given."""
        self._weights, self._ranks = weights, ranks
        self._trained = [each for each in weights if each.is_trained]
        self._zero = zero = _DEFAULTS | config["zero_optimization"]
        self._stage = zero["stage"]
        self._weight_size = 2 if config["bf16"]["enabled"] or config["fp16"]["enabled"] else _FP32
        self._gradient_size = _FP32 if config["data_types"]["grad_accum_dtype"] == "fp32" else 2
        self._offloads_weights = is_offloaded(config, "param")
        self._offloads_optimizer = is_offloaded(config, "optimizer")
        # DeepSpeed's optimizer for this case sums, reduces and applies one flat buffer in place.
        is_mixed = config["bf16"]["enabled"] and self._gradient_size == _FP32
        self._has_flat_gradients = is_mixed and self._stage == 1 and not self._offloads_optimizer

    def held(self, has_ema: bool) -> list[Item]:
        """What stays from one micro-batch to the next."""
        master = _FP32 * self._share(self._trained, self._ranks)
        weights = self._bytes(self._weights, self._ranks if self._stage == 3 else 1)
        items = [Item("weights", weights, self._offloads_weights)]
        if (per_host := self._zero.get("zero_hpz_partition_size", 1)) > 1:
            copy = self._bytes(self._weights, per_host)
            items.append(Item("weights' hybrid copy", copy, self._offloads_weights))
        items += self._gradients(master)
        offloads = self._offloads_weights or self._offloads_optimizer
        are_the_weights = self._stage == 3 and self._weight_size == _FP32 and not offloads
        kept = {"master weights": 0 if are_the_weights else master}
        kept |= {"optimizer state": 2 * master, "EMA": master * has_ema}
        return items + [Item(name, n, self._offloads_optimizer) for name, n in kept.items() if n]

    def buffers(self) -> int:
        """For reducing gradients, and at stage 3 the weights that are gathered at one time."""
        zero = self._zero
        buckets = 2 if self._stage < 3 and zero.get("overlap_comm") else 1
        reducing = buckets * zero["reduce_bucket_size"] * self._gradient_size
        if self._stage < 3:
            return 0 if self._has_flat_gradients else reducing
        sizes = [each.numel for each in self._weights]
        small = sum(size for size in sizes if size <= zero["stage3_param_persistence_threshold"])
        ahead = min(zero["stage3_prefetch_bucket_size"], zero["stage3_max_live_parameters"])
        # The last blocks stay for the backward pass, and the distance counts each of them twice.
        staying = zero["stage3_max_reuse_distance"] // 2
        gathered = small + _largest(self._weights, "unit") + ahead + staying
        return reducing + self._weight_size * min(gathered, sum(sizes))

    def update(self) -> int:
        """The optimizer takes a flat fp32 copy of the gradients, for one group at a time."""
        if self._offloads_optimizer or self._has_flat_gradients:
            return 0
        group = max(self._parts())
        if self._stage == 3:
            group = min(group, self._zero["sub_group_size"])
        return group * (_FP32 + self._gradient_size % _FP32)

    def saved(self, has_ema: bool) -> int:
        """What a checkpoint that is written in the background copies to the host first."""
        return (3 + has_ema) * _FP32 * self._share(self._trained, self._ranks)

    def pinning_waste(self) -> int:
        """PyTorch rounds each pinned buffer up to a power of two, and keeps freed ones."""
        in_use, freed = list[int](), list[int]()
        parts = self._parts()
        if self._offloads_weights and self._zero["offload_param"].get("pin_memory"):
            for each in self._weights:  # trained ones then move into one buffer for each part
                size = self._bytes([each], self._ranks)
                (freed if each.is_trained else in_use).append(size)
            in_use += [self._weight_size * size for size in parts]
        if self._offloads_optimizer and self._zero["offload_optimizer"].get("pin_memory"):
            most = (self._stage == 3 and self._zero["sub_group_size"]) or max(parts)
            groups = [min(most, size - at) for size in parts for at in range(0, size, most)]
            in_use += [_FP32 * size for size in groups] * 2  # master weights, and their gradients
            in_use.append(self._gradient_size * sum(parts))
        return sum(1 << (size - 1).bit_length() for size in (*in_use, *freed) if size) - sum(in_use)

    def _gradients(self, master: int) -> list[Item]:
        ranks = 1 if self._stage == 1 else self._ranks
        summed = self._gradient_size * self._share(self._trained, ranks)
        if not self._offloads_optimizer:
            return [Item("gradients", summed)]
        if self._stage == 1:
            return [Item("gradients", summed), Item("gradients in fp32", master, True)]
        return [Item("gradients", summed + master, True)]

    @staticmethod
    def _share(weights: Iterable[Weight], ranks: int) -> int:
        return sum(each.partition(ranks) for each in weights)

    @staticmethod
    def _bytes(weights: Iterable[Weight], ranks: int) -> int:
        return sum(each.partition(ranks) * each.itemsize for each in weights)

    def _parts(self) -> list[int]:
        """This rank's elements of each trained part."""
        names = {each.part for each in self._trained}
        parts = ([each for each in self._trained if each.part == name] for name in names)
        return [self._share(part, self._ranks) for part in parts]


def _totals(weights: Iterable[Weight], field: str) -> Counter[str]:
    totals = Counter[str]()
    for each in weights:
        totals[getattr(each, field)] += each.numel
    return totals


def _largest(weights: Iterable[Weight], field: str) -> int:
    return max(_totals(weights, field).values())
