"""What one GPU needs for a recipe, or for that recipe with some overrides."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from ds_train.check.activations import peak_bytes
from ds_train.check.data import Data, Packing
from ds_train.check.model import Sketch
from ds_train.check.state import Item, ZeroState
from ds_train.engine import devices
from ds_train.errors import SkipSample, UserError, first_line
from ds_train.family import Family
from ds_train.recipe.loading import restore_recipe
from ds_train.recipe.schema import Precision
from ds_train.recipe.zero import ZeroConfig, load_zero_config

GIB = 2**30
USABLE = 0.9  # the rest goes to CUDA itself, and to gaps between allocations
_ASSUMED_GIB, _ASSUMED_PER_HOST = 80, 8


@dataclass(frozen=True)
class Gpus:
    count: int
    gib: float
    precision: Precision
    """What `train.precision: auto` means on them."""

    @classmethod
    def chosen(cls, count: int | None, gib: float | None) -> "Gpus":
        if gib is not None and not math.isfinite(gib):
            raise UserError("--gpu-memory takes a number of GiB, such as 24.")
        if not torch.cuda.is_available():
            return cls(count or 1, gib or _ASSUMED_GIB, "bf16")
        device = torch.device("cuda", 0)
        own = torch.cuda.get_device_properties(device).total_memory / GIB
        return cls(
            count or torch.cuda.device_count(), gib or own, devices.default_precision(device)
        )

    @property
    def per_host(self) -> int:
        is_one_host = self.count <= _ASSUMED_PER_HOST
        return self.count if is_one_host else math.gcd(self.count, _ASSUMED_PER_HOST)

    @property
    def room(self) -> float:
        return USABLE * self.gib * GIB


@dataclass(frozen=True)
class Need:
    zero: ZeroConfig
    gpus: Gpus
    sketch: Sketch
    packing: Packing
    lasting: list[Item]
    passing: Item
    """A micro-batch's activations or the optimizer's update, whichever is larger."""
    gaps: list[str]
    """What could not be counted."""

    @property
    def items(self) -> list[Item]:
        return [*self.lasting, self.passing]

    @property
    def on_gpu(self) -> int:
        return sum(item.num_bytes for item in self.items if not item.is_offloaded)

    @property
    def on_host(self) -> int:
        return sum(item.num_bytes for item in self.items if item.is_offloaded)

    @property
    def fits(self) -> bool:
        return self.on_gpu <= self.gpus.room


class Estimator:
    def __init__(self, family: Family[Any], zero: ZeroConfig, data: Data, gpus: Gpus) -> None:
        self._family, self._zero, self._data, self._gpus = family, zero, data, gpus
        self.precision = zero.precision(gpus.precision)
        self._sketches: dict[str, Sketch] = {}
        self._peaks: dict[object, int] = {}
        self.encoders: dict[str, int] = {}
        """The parameters of each frozen one."""
        self.refusal: UserError | None = None
        """With which training would fail to load them."""
        self._encoder_gap = ""
        kind, dtype = type(family), devices.encoder_dtype(self.precision)
        try:
            for name, encoder in family.sketch_encoders(dtype).items():
                self.encoders[name] = sum(each.numel() for each in encoder.parameters())
        except UserError as error:
            self.refusal, self._encoder_gap = error, "an encoder could not be opened."
        has_encoders = kind.load_encoders is not Family.load_encoders
        if has_encoders and kind.sketch_encoders is Family.sketch_encoders:
            self._encoder_gap = "the family has no sketch_encoders."

    def need(self, overrides: Sequence[str] = (), count: int | None = None) -> Need:
        zero, gpus = self._zero, replace(self._gpus, count=count or self._gpus.count)
        family = copy.copy(self._family)
        if overrides:
            values = zero.recipe.model_dump(mode="json")
            family.recipe = restore_recipe(values, zero.recipe_name, overrides)
            zero = load_zero_config(family.recipe, zero.recipe_name)
        recipe = family.recipe
        if (adapters := str(recipe.lora)) not in self._sketches:
            self._sketches[adapters] = Sketch.of(family, devices.DTYPES[self.precision])
        sketch, packing = self._sketches[adapters], self._data.packing(recipe.train, gpus.count)

        config = zero.for_deepspeed(self.precision, gpus.count, gpus.per_host)
        state, size = ZeroState(sketch.weights, config, gpus.count), self._encoder_size()
        lasting = state.held(has_ema=recipe.ema.decay is not None)
        lasting += [Item(name, numel * size) for name, numel in self.encoders.items()]
        lasting.append(Item("ZeRO's buffers", state.buffers()))
        passing, gaps = Item("the optimizer's update", state.update()), []
        if self._encoder_gap:
            gaps.append(f"The frozen encoders and the activations: {self._encoder_gap}")
        else:
            try:
                if (peak := self._activations(family, sketch, packing)) > passing.num_bytes:
                    passing = Item("activations", peak)
            except UserError:
                raise
            except Exception as error:  # a model's own code may need values in any way
                gaps.append(f"The activations, which shapes alone do not give: {first_line(error)}")
        return Need(zero, gpus, sketch, packing, lasting, passing, gaps)

    def _encoder_size(self) -> int:
        return devices.encoder_dtype(self.precision).itemsize

    def _activations(self, family: Family[Any], sketch: Sketch, packing: Packing) -> int:
        visits = [each.visit for each in packing.largest]
        recomputes = family.recipe.train.activation_checkpointing
        key = id(sketch), recomputes, tuple((visit.source, visit.turn) for visit in visits)
        if key not in self._peaks:
            encoded = []
            for visit in visits:
                with suppress(SkipSample):
                    encoded.append(self._family.encode(visit.read()))
            batch = self._family.collate(encoded)
            self._peaks[key] = peak_bytes(family, sketch.model, batch, recomputes)
        return self._peaks[key]
