"""The bytes that ZeRO keeps for a model on one rank. benchmarks/memory_estimate.py checks them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ds_train.check.model import Weight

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
        # DeepSpeed's optimizer for this pair leaves each gradient beside its sum in fp32.
        self._keeps_bf16_gradients = config["bf16"]["enabled"] and self._gradient_size == _FP32
        self._offloads_weights, self._offloads_optimizer = (
            zero.get(key, {}).get("device") == "cpu"
            for key in ("offload_param", "offload_optimizer")
        )

    def held(self, has_ema: bool) -> list[Item]:
        """What stays from one micro-batch to the next."""
        master = _FP32 * self._share(self._trained, self._ranks)
        weights = self._share(self._weights, self._ranks if self._stage == 3 else 1)
        items = [Item("weights", self._weight_size * weights, self._offloads_weights)]
        if (per_host := self._zero.get("zero_hpz_partition_size", 1)) > 1:
            copy = self._weight_size * self._share(self._weights, per_host)
            items.append(Item("weights' hybrid copy", copy, self._offloads_weights))
        items += self._gradients(master)
        is_offloaded = self._offloads_weights or self._offloads_optimizer
        are_the_weights = self._stage == 3 and self._weight_size == _FP32 and not is_offloaded
        kept = {"master weights": 0 if are_the_weights else master}
        kept |= {"moments": 2 * master, "EMA": master * has_ema}
        return items + [Item(name, n, self._offloads_optimizer) for name, n in kept.items() if n]

    def buffers(self) -> int:
        """For reducing gradients, and at stage 3 the weights that are gathered at one time."""
        zero = self._zero
        buckets = 2 if self._stage < 3 and zero.get("overlap_comm") else 1
        reducing = buckets * zero["reduce_bucket_size"] * self._gradient_size
        if self._stage < 3 or (self._ranks == 1 and not self._offloads_weights):
            return reducing  # a lone rank computes with its partitions themselves
        sizes = [each.numel for each in self._weights]
        small = sum(size for size in sizes if size <= zero["stage3_param_persistence_threshold"])
        ahead = min(zero["stage3_prefetch_bucket_size"], zero["stage3_max_live_parameters"])
        # The last blocks stay for the backward pass, and the distance counts each of them twice.
        staying = zero["stage3_max_reuse_distance"] // 2
        gathered = small + _largest(self._weights, "unit") + ahead + staying
        return reducing + self._weight_size * min(gathered, sum(sizes))

    def update(self) -> int:
        """The optimizer takes a flat fp32 copy of the gradients, for one group at a time."""
        if self._offloads_optimizer:
            return 0
        group = math.ceil(_largest(self._trained, "part") / self._ranks)
        if self._stage == 3:
            group = min(group, self._zero["sub_group_size"])
        return group * (_FP32 + self._gradient_size % _FP32)

    def _gradients(self, master: int) -> list[Item]:
        ranks = 1 if self._stage == 1 else self._ranks
        size = self._gradient_size
        if self._stage == 1 and self._keeps_bf16_gradients and not self._offloads_optimizer:
            size += self._weight_size
        summed = size * self._share(self._trained, ranks)
        if not self._offloads_optimizer:
            return [Item("gradients", summed)]
        if self._stage == 1:
            return [Item("gradients", summed), Item("gradients in fp32", master, True)]
        return [Item("gradients", summed + master, True)]

    @staticmethod
    def _share(weights: Iterable[Weight], ranks: int) -> int:
        return sum(math.ceil(each.numel / ranks) for each in weights)


def _largest(weights: Iterable[Weight], field: str) -> int:
    totals = Counter[str]()
    for each in weights:
        totals[getattr(each, field)] += each.numel
    return max(totals.values())
