"""What one device, and its host, need for a recipe under a choice of layout."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from ds_train.distributed import devices
from ds_train.distributed.choice import Choice, blocks_of
from ds_train.distributed.layout.activations import Peak, peak_bytes
from ds_train.distributed.layout.hardware import GIB, Hardware
from ds_train.distributed.layout.meta_model import MetaFamily, MetaModel
from ds_train.distributed.layout.state import Item, ZeroState
from ds_train.distributed.layout.workload import Planned, Workload, tokens_of, work_of
from ds_train.errors import SkipSample, UserError, first_line
from ds_train.family import Family
from ds_train.nn.attention.patterns import Visibility
from ds_train.nn.execution.transfer import map_leaves
from ds_train.recipe.loading import Draft
from ds_train.recipe.schema import Recipe
from ds_train.recipe.train_schema import Precision
from ds_train.recipe.zero.config import ZeroConfig, load_zero_config

_COPY = "a checkpoint's copy"


class _Pass(NamedTuple):
    """Of a micro-batch, in bytes."""

    activations: Peak = Peak(0, 0)
    loaded: int = 0
    exchanged: int = 0


@dataclass(frozen=True)
class MemoryEstimate:
    zero: ZeroConfig
    gpus: Hardware
    choice: Choice
    meta_model: MetaModel
    largest: list[Planned]
    """The micro-batch whose activations were counted."""
    lasting: list[Item]
    passing: Item
    """Those activations or the optimizer's update, whichever is larger."""
    beside: list[Item]
    """What a rank holds on the host beside any offloaded state."""
    gaps: list[str]
    """What could not be counted."""
    config: dict[str, Any]
    """What DeepSpeed would be given."""
    exchanged: int
    """The bytes of that micro-batch's rows that pass through the experts' all-to-alls."""

    @property
    def items(self) -> list[Item]:
        return [*self.lasting, self.passing]

    @property
    def tokens(self) -> int:
        return tokens_of(self.largest)

    @property
    def on_gpu(self) -> int:
        return sum(item.num_bytes for item in self.items if not item.is_offloaded)

    @property
    def offloaded(self) -> int:
        return sum(item.num_bytes for item in self.items if item.is_offloaded)

    @property
    def host_items(self) -> list[Item]:
        """Over all ranks of a host."""
        items = [Item("offloaded state", self.offloaded), *self.beside]
        return [Item(name, size * self.gpus.per_host) for name, size, _ in items if size]

    @property
    def on_host(self) -> int:
        return sum(item.num_bytes for item in self.host_items)

    @property
    def fits_host(self) -> bool:
        """A checkpoint does without its copy, if there is no room for one."""
        needed = sum(item.num_bytes for item in self.host_items if item.name != _COPY)
        return needed <= self.gpus.host_room

    @property
    def fits(self) -> bool:
        return self.on_gpu <= self.gpus.room

    @property
    def fitting_tokens(self) -> int:
        """If activations were in proportion to tokens."""
        spare = self.gpus.room - self.on_gpu + self.passing.num_bytes
        return int(self.tokens * spare / max(self.passing.num_bytes, 1))


@dataclass
class _Memo:
    """Shared by a recipe and its variations."""

    meta_family: MetaFamily | None = None
    meta_models: dict[object, MetaModel] = field(default_factory=dict)
    batch: tuple[object, Any] = (None, None)
    """Only the latest, as they can be large."""
    passes: dict[object, _Pass] = field(default_factory=dict)
    flops_per_work: float | None = None
    has_attention_masks: bool | None = None


@dataclass(frozen=True)
class Estimator:
    """It works nothing out until it is asked."""

    family: Family[Any]
    """Only read, so it may be the one that trains."""
    spare_family: Callable[[], Family[Any]]
    """Gives one that may be run on the meta device."""
    zero: ZeroConfig
    workload: Workload
    hardware: Hardware
    memo: _Memo = field(default_factory=_Memo)

    def varied(self, overrides: Sequence[str], count: int | None = None) -> "Estimator":
        name, gpus = self.zero.recipe_name, self.hardware
        draft = Draft.of_values(self.recipe.model_dump(mode="json"), name, overrides)
        recipe = draft.finish(lambda _: type(self.recipe))
        gpus = gpus.times(count) if count else gpus
        return replace(self, zero=load_zero_config(recipe, name), hardware=gpus)

    @property
    def recipe(self) -> Recipe:
        return self.zero.recipe

    @property
    def gpus(self) -> Hardware:
        return replace(self.hardware, gib=self.recipe.train.memory_gib or self.hardware.gib)

    @property
    def precision(self) -> Precision:
        return self.zero.precision(self.hardware.precision)

    @property
    def meta_family(self) -> MetaFamily:
        if self.memo.meta_family is None:
            dtype = devices.encoder_dtype(self.precision)
            self.memo.meta_family = MetaFamily(
                self.spare_family(), self.workload.encoder_use, dtype
            )
        return self.memo.meta_family

    @property
    def meta_model(self) -> MetaModel:
        return self.meta_model_for(1)

    def meta_model_for(self, experts: int) -> MetaModel:
        if (key := (str(self.recipe.lora), experts)) not in self.memo.meta_models:
            family, dtype = self.meta_family.family, devices.DTYPES[self.precision]
            self.memo.meta_models[key] = MetaModel.of(family, self.recipe.lora, dtype, experts)
        return self.memo.meta_models[key]

    @property
    def num_blocks(self) -> int:
        return len(blocks_of(self.meta_model.model, self.family))

    @property
    def has_attention_masks(self) -> bool:
        if self.memo.has_attention_masks is None:
            masks = list[Visibility]()
            batch = self.batch(self.workload.costliest(self.workload.survey.longest))
            map_leaves(Visibility, masks.append, batch)
            self.memo.has_attention_masks = bool(masks)
        return self.memo.has_attention_masks

    def batch(self, samples: Sequence[Planned]) -> Any:
        if (key := _identity(samples)) != self.memo.batch[0]:
            family, encoded = self.meta_family.family, []
            for each in samples:
                with suppress(SkipSample):
                    encoded.append(family.encode(each.visit.read()))
            self.memo.batch = key, family.collate(encoded)
        return self.memo.batch[1]

    @property
    def flops_per_work(self) -> float:
        """The planner's `Cost.work` is in any unit."""
        if self.memo.flops_per_work is None:
            samples = self.workload.costliest(self.workload.survey.longest)
            flops = self.meta_family.family.flops(self.batch(samples))
            self.memo.flops_per_work = flops / (work_of(samples) or 1)
        return self.memo.flops_per_work

    def need(self, choice: Choice) -> MemoryEstimate:
        zero, gpus, recipe = self.zero.named(choice.deepspeed), self.gpus, self.recipe
        if recipe.train.micro_batch_tokens == "auto":
            largest = self.workload.costliest(choice.micro_batch_tokens)
        else:
            largest = self.workload.packing(choice.micro_batch_tokens, gpus.count).largest
        config = zero.for_deepspeed(
            self.precision, gpus.count, gpus.per_host, choice.keeps_gathered
        )
        meta_model = self.meta_model_for(choice.experts)
        state = ZeroState(meta_model.weights, config, gpus.count)
        size, has_ema = devices.encoder_dtype(self.precision).itemsize, recipe.ema.decay is not None
        lasting = state.held(has_ema, bool(recipe.preference))
        lasting += [Item(name, numel * size) for name, numel in self.meta_family.encoders.items()]
        if buffers := state.buffers():
            lasting.append(Item("ZeRO's buffers", buffers))
        if meta_model.dequantized_bytes:
            lasting.append(Item("one weight, dequantized", meta_model.dequantized_bytes))

        (peaks, loaded, exchanged), gaps = _Pass(), []
        if self.meta_family.gap:
            gaps.append(f"The frozen encoders and the activations: {self.meta_family.gap}")
        else:
            try:
                peaks, loaded, exchanged = self._pass(largest, choice)
            except UserError:
                raise
            except Exception as error:  # a model's own code may need values in any way
                gaps.append(f"The activations, which shapes alone do not give: {first_line(error)}")
        peak = peaks.widening if state.widens_gradients else peaks.plain
        passing = Item("activations", peak)
        if state.update() >= peak:
            passing = Item("the optimizer's update", state.update())

        # A rank holds its share of the step that it trains, and of the next.
        shares = 2 * self.workload.tokens_per_step / gpus.count / max(tokens_of(largest), 1)
        cache = recipe.data.encoder_cache_gib * GIB if choice.caches_encoders else 0
        beside = [
            Item("pinned buffers' rounding", state.pinning_waste()),
            Item(_COPY, state.saved(has_ema) if recipe.checkpoint.background else 0),
            Item("loaded steps", int(shares * loaded)),
            Item("encoder cache, at most", int(cache)),
        ]
        return MemoryEstimate(
            zero,
            gpus,
            choice,
            meta_model,
            largest,
            lasting,
            passing,
            beside,
            gaps,
            config,
            exchanged,
        )

    def _pass(self, samples: Sequence[Planned], choice: Choice) -> _Pass:
        meta_model = self.meta_model_for(choice.experts)
        model, exchange = meta_model.model, meta_model.exchange
        key = id(model), choice.recompute, _identity(samples)
        if key not in self.memo.passes:
            family, batch = self.meta_family.family, self.batch(samples)
            size = sum(each.nbytes for each in tree_leaves(batch) if torch.is_tensor(each))
            exchange.own_bytes = 0
            peak = peak_bytes(family, model, batch, choice.recompute)
            self.memo.passes[key] = _Pass(peak, size, exchange.own_bytes)
        return self.memo.passes[key]


def _identity(samples: Sequence[Planned]) -> object:
    return tuple((each.visit.source, each.visit.turn) for each in samples)
