"""The bytes that ZeRO keeps for a model on one rank. benchmarks.memory.estimate checks them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ds_train.distributed.layout.meta_model import Weight
from ds_train.recipe.zero.config import is_offloaded

_FP32 = 4
# DeepSpeed's own, in elements.
_DEFAULTS = {
    "reduce_scatter": True,
    "use_multi_rank_bucket_allreduce": True,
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
        self.settings = zero = _DEFAULTS | config["zero_optimization"]
        self.stage = zero["stage"]
        self._weight_size = 2 if config["bf16"]["enabled"] or config["fp16"]["enabled"] else _FP32
        self.gradient_size = _FP32 if config["data_types"]["grad_accum_dtype"] == "fp32" else 2
        self.offloads_weights = is_offloaded(config, "param")
        self.offloads_optimizer = is_offloaded(config, "optimizer")
        # DeepSpeed's optimizer for this case sums, reduces and applies one flat buffer in place.
        is_mixed = config["bf16"]["enabled"] and self.gradient_size == _FP32
        self._has_flat_gradients = is_mixed and self.stage == 1 and not self.offloads_optimizer

    @property
    def all_reduces(self) -> bool:
        """Whether every rank gets every gradient's sum, which doubles the traffic."""
        zero = self.settings
        if self.stage < 3 and (self._has_flat_gradients or zero["use_multi_rank_bucket_allreduce"]):
            return True
        return not zero["reduce_scatter"]

    @property
    def widens_gradients(self) -> bool:
        """Whether each is reduced in an fp32 copy."""
        return self.stage > 1 and self.gradient_size != self._weight_size

    def is_persistent(self, weight: Weight) -> bool:
        return weight.numel <= self.settings["stage3_param_persistence_threshold"]

    def staying_units(self) -> set[str]:
        """The last ones, which stay gathered from their forward pass to their backward pass."""
        units, between, sizes = set(), 0, Counter[str]()
        for each in self._weights:
            sizes[each.unit] += each.numel
        for unit, numel in reversed(sizes.items()):
            if between >= self.settings["stage3_max_reuse_distance"]:
                break
            units.add(unit)
            between += 2 * numel
        return units

    def held(self, has_ema: bool, has_reference: bool = False) -> list[Item]:
        """What stays from one micro-batch to the next."""
        master = _FP32 * self._share(self._trained, self._ranks)
        weights = self._bytes(self._weights, self._ranks if self.stage == 3 else 1)
        items = [Item("weights", weights, self.offloads_weights)]
        if has_reference:
            copy = self._bytes(self._trained, self._ranks if self.stage == 3 else 1)
            items.append(Item("reference", copy, self.offloads_weights))
        if (per_host := self.settings.get("zero_hpz_partition_size", 1)) > 1:
            copy = self._bytes(self._weights, per_host)
            items.append(Item("weights' hybrid copy", copy, self.offloads_weights))
        items += self._gradients(master)
        offloads = self.offloads_weights or self.offloads_optimizer
        are_the_weights = self.stage == 3 and self._weight_size == _FP32 and not offloads
        kept = {"master weights": 0 if are_the_weights else master}
        kept |= {"optimizer state": 2 * master, "EMA": master * has_ema}
        return items + [Item(name, n, self.offloads_optimizer) for name, n in kept.items() if n]

    def buffers(self) -> int:
        """For reducing gradients, and at stage 3 the weights that are gathered at one time."""
        zero = self.settings
        buckets = 2 if self.stage < 3 and zero.get("overlap_comm") else 1
        reducing = buckets * zero["reduce_bucket_size"] * self.gradient_size
        if self.stage < 3:
            return 0 if self._has_flat_gradients else reducing
        # A rank that holds all of a weight uses it where it lies.
        moved = [w for w in self._weights if self.offloads_weights or w.holders(self._ranks) > 1]
        lasting = sum(each.num_bytes for each in moved if self.is_persistent(each))
        units, frozen = Counter[str](), Counter[str]()
        for each in moved:
            if not self.is_persistent(each):
                units[each.unit] += each.num_bytes
                frozen[each.unit] += 0 if each.is_trained else each.num_bytes
        ahead = min(zero["stage3_prefetch_bucket_size"], zero["stage3_max_live_parameters"])
        largest = max(units.values(), default=0) + ahead * self._weight_size
        staying = sum(units[unit] for unit in self.staying_units())
        gathered = min(max(largest, staying), units.total())
        # A gather has a buffer beside its result. A trained weight's gradient later takes as much.
        return reducing + lasting + gathered + max(frozen.values(), default=0)

    def update(self) -> int:
        """The optimizer takes a flat fp32 copy of the gradients, for one group at a time."""
        if self.offloads_optimizer or self._has_flat_gradients:
            return 0
        group = max(self._parts())
        if self.stage == 3:
            group = min(group, self.settings["sub_group_size"])
        return group * (_FP32 + self.gradient_size % _FP32)

    def saved(self, has_ema: bool) -> int:
        """What a checkpoint that is written in the background copies to the host first."""
        return (3 + has_ema) * _FP32 * self._share(self._trained, self._ranks)

    def pinning_waste(self) -> int:
        """PyTorch rounds each pinned buffer up to a power of two, and keeps freed ones."""
        in_use, freed = list[int](), list[int]()
        parts = self._parts()
        if self.offloads_weights and self.settings["offload_param"].get("pin_memory"):
            for each in self._weights:  # trained ones then move into one buffer for each part
                size = self._bytes([each], self._ranks)
                (freed if each.is_trained else in_use).append(size)
            in_use += [self._weight_size * size for size in parts]
        if self.offloads_optimizer and self.settings["offload_optimizer"].get("pin_memory"):
            most = (self.stage == 3 and self.settings["sub_group_size"]) or max(parts)
            groups = [min(most, size - at) for size in parts for at in range(0, size, most)]
            in_use += [_FP32 * size for size in groups] * 2  # master weights, and their gradients
            in_use.append(self.gradient_size * sum(parts))
        return sum(1 << (size - 1).bit_length() for size in (*in_use, *freed) if size) - sum(in_use)

    def _gradients(self, master: int) -> list[Item]:
        ranks = 1 if self.stage == 1 else self._ranks
        summed = self.gradient_size * self._share(self._trained, ranks)
        if not self.offloads_optimizer:
            return [Item("gradients", summed)]
        if self.stage == 1:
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
