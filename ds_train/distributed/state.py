"""This rank's share of the weights, the optimizer state and the EMA, by parameter name.

Everything is a view into DeepSpeed's own buffers: nothing is gathered to load or to save.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ds_train.checkpoint.format import Checkpoint, Kind, Slice
from ds_train.checkpoint.tensor_file import Entry
from ds_train.checkpoint.weights import Weights
from ds_train.distributed import internals
from ds_train.distributed.internals import Engine
from ds_train.distributed.ranks import Ranks
from ds_train.errors import UserError
from ds_train.nn.execution.transfer import copy_stream
from ds_train.nn.inventory import Inventory
from ds_train.nn.reference import Reference

ADAM_STATE: tuple[Literal["exp_avg"], Literal["exp_avg_sq"]] = ("exp_avg", "exp_avg_sq")
_PIECE = 2**24  # elements


class ShardedState:
    def __init__(
        self, engine: Engine, ranks: Ranks, ema_decay: float | None, has_reference: bool = False
    ) -> None:
        self._engine = engine
        self._ranks = ranks
        self._dtype = internals.weight_type(engine)
        self._inventory = inventory = Inventory(engine.module, internals.full_shape)
        self._tensors, self.quantized = inventory.tensors, inventory.quantized
        self.shapes, self.parameters = inventory.shapes, inventory.parameters
        self.trained, self.frozen = inventory.trained, inventory.frozen

        optimizer = engine.basic_optimizer
        self._parts = {
            master: optimizer.param_groups[group]["part"]
            for master, group in internals.masters(engine)
        }
        self._adam = optimizer.state
        for master in self._parts:  # AdamW would create these at its first step, too late to load
            self._adam[master] = {moment: torch.zeros_like(master) for moment in ADAM_STATE}
            self._adam[master]["step"] = master.new_zeros(())
        self._ema_decay = ema_decay
        self._ema = {}
        if ema_decay is not None:
            self._ema = {master: torch.zeros_like(master) for master in self._parts}
        self._is_swapped = False
        self.reference = None
        if has_reference:
            held = {name: internals.storage_of(self._tensors[name]) for name in self.trained}
            self.reference = Reference(
                engine.module, held, partial(internals.release_gathered, engine)
            )
        self.updates = UpdateLock(ranks.device)
        optimizer.register_step_pre_hook(self.updates.begin_update)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        optional: dict[Kind, object] = {"ema": self._ema, "reference": self.reference}
        return "weights", *ADAM_STATE, *filter(optional.get, optional)

    def numel(self, names: Iterable[str]) -> int:
        """Over all ranks."""
        return sum(math.prod(self.shapes[name]) for name in names)

    def load(self, kind: Kind, source: Weights) -> None:
        """Tensors that `source` lacks are left as they are; the EMA and the reference follow
        loaded weights."""
        for name, own in self._slices(kind):
            if name in source:
                source[name].read_into(own.values, own.start)
        if kind == "weights":
            for name, weight in self.quantized.items():
                held = [_held(weight.codes), _held(weight.scales)]
                first = self._inventory.first_element(name)
                weight.load(source[name], self._dtype, self._ranks.device, held, first)
            internals.publish_masters(self._engine)
            for master, average in self._ema.items():
                average.copy_(master.data)
            if self.reference:
                self.reference.take_current()

    def restore(self, checkpoint: Checkpoint) -> None:
        if self.reference and (now_frozen := self.frozen.intersection(checkpoint.manifest.trained)):
            raise UserError(
                f"optimizer: {min(now_frozen)} has been trained, so freezing it would change the "
                "reference. Give its part a learning rate above 0, or begin a new run."
            )
        for kind in self.kinds:
            self.load(kind, checkpoint.read(kind))
        for master, part in self._parts.items():
            self._adam[master]["step"].fill_(checkpoint.manifest.adam_steps.get(part, 0))
        internals.restore_loss_scaler(self._engine, checkpoint.manifest.loss_scaler)

    def slice_table(self) -> dict[str, list[tuple[int, int, int]]]:
        """For each tensor, the rank, start and length of its slices to save. Collective."""
        mine = {n: (p.start, len(p.values)) for n, p in self.slices_to_save("weights").items()}
        mine |= {name: self._even_share(name) for name in self.quantized}
        slices: dict[str, list[tuple[int, int, int]]] = {}
        for rank, of_rank in enumerate(self._ranks.gather(mine)):
            for name, (start, length) in of_rank.items():
                slices.setdefault(name, []).extend([(rank, start, length)] if length else [])
        # Under expert parallelism, the order of the ranks is not that of their slices.
        return {name: sorted(own, key=lambda each: each[1]) for name, own in slices.items()}

    def slices_to_save(self, kind: Kind) -> dict[str, Slice]:
        """Over all ranks, these cover each element once, but for the quantized tensors."""
        slices = {}
        if kind == "reference":  # which below stage 3 is whole on every rank, as the weights are
            whole = dict(self._slices(kind))
            for name, (values, start) in self.slices_to_save(ADAM_STATE[0]).items():
                own = whole[name]
                slices[name] = Slice(own.values[start - own.start :][: len(values)], start)
            return slices
        for name, own in self._slices(kind):
            tensor = self._tensors[name]
            if not (tensor.requires_grad or internals.is_partitioned(tensor)):  # others hold it too
                start, length = self._even_share(name)
                own = Slice(own.values[start - own.start :][:length], start)
            if len(own.values):
                slices[name] = own
        return slices

    def originals_to_save(self, source: Weights) -> dict[str, Entry]:
        """This rank's slices of the quantized tensors, unquantized, from what it has loaded."""

        def pieces(name: str, start: int, length: int) -> Iterator[Tensor]:
            for at in range(0, length, _PIECE):
                yield source[name].flat_part(start + at, min(_PIECE, length - at)).read()

        shares = {name: self._even_share(name) for name in self.quantized}
        return {
            name: Entry(self._dtype, (length,), pieces(name, start, length))
            for name, (start, length) in shares.items()
            if length
        }

    def adam_steps(self) -> dict[str, int]:
        return {part: int(self._adam[master]["step"]) for master, part in self._parts.items()}

    def loss_scaler(self) -> dict[str, float]:
        return internals.loss_scaler_state(self._engine)

    def on_skipped_update(self, report: Callable[[list[str]], None]) -> None:
        """Gives `report` the parameters whose gradients on this rank hold NaN or Inf."""

        def look() -> None:
            gradients = (
                (n, internals.own_gradient(self._engine, self._tensors[n])) for n in self.trained
            )
            report(
                [name for name, each in gradients if each is not None and not each.isfinite().all()]
            )

        internals.before_dropping_gradients(self._engine, look)

    def update_ema(self) -> None:
        if self._ema_decay is not None:
            for master, average in self._ema.items():
                average.lerp_(master.data, 1 - self._ema_decay)

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """The model computes with the EMA, if there is one, inside the block. Collective."""
        self._swap_ema()
        yield
        self._swap_ema()

    def _swap_ema(self) -> None:
        if not self._ema:
            return
        with self.updates.updating():
            for master, average in self._ema.items():
                # In slices, so that the swap never needs a third copy of the partition.
                slices = master.data.split(_PIECE), average.split(_PIECE)
                for first, second in zip(*slices, strict=True):
                    held = first.clone()
                    first.copy_(second)
                    second.copy_(held)
            self._is_swapped = not self._is_swapped
        internals.publish_masters(self._engine)

    def _slices(self, kind: Kind) -> Iterator[tuple[str, Slice]]:
        for name, tensor in self._tensors.items():
            first = self._inventory.first_element(name)
            if tensor.requires_grad and self.reference and kind == "reference":
                values, start = _held(tensor)
                yield (
                    name,
                    Slice(self.reference.values[name].view(-1)[: len(values)], first + start),
                )
            elif tensor.requires_grad:
                if fragment := internals.fragment(self._engine, tensor):
                    values = self._buffer(kind, fragment.master)[fragment.in_master]
                    yield name, Slice(values, first + fragment.start)
            elif kind == "weights":
                values, start = _held(tensor)
                yield name, Slice(values, first + start)

    def _even_share(self, name: str) -> tuple[int, int]:
        """The start and the length of this rank's part of a tensor, however it is held."""
        size = self._inventory.group_size(name)
        numel = self.numel([name]) // size
        length = math.ceil(numel / (self._ranks.count // size))
        start = min(self._ranks.rank // size * length, numel)
        return self._inventory.first_element(name) + start, min(length, numel - start)

    def _buffer(self, kind: Kind, master: Tensor) -> Tensor:
        if kind in ADAM_STATE:
            return self._adam[master][kind]
        return self._ema[master] if (kind == "ema") != self._is_swapped else master.data


def _held(frozen: Tensor) -> Slice:
    if internals.is_partitioned(frozen):
        return Slice(*internals.partition(frozen))
    return Slice(frozen.data.view(-1), 0)


class UpdateLock:
    """An update that fails never releases it, as the state is then that of no step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.lock = threading.Lock()
        self.is_updating = False
        self._updated = self._event()

    def begin_update(self, *_: object) -> None:
        if not self.is_updating:
            self.lock.acquire()
            self.is_updating = True

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Begins an update, or completes the one that has begun."""
        self.begin_update()
        yield
        self._updated, self.is_updating = self._event(), False
        self.lock.release()

    def reading(self) -> AbstractContextManager[None]:
        """For a thread that copies from the GPU, whose own stream may be stuck in a collective."""
        return self._on_a_side_stream(self._updated)

    @contextmanager
    def _on_a_side_stream(self, updated: "torch.cuda.Event | None") -> Iterator[None]:
        if updated is None:
            yield
            return
        updated.synchronize()
        with torch.cuda.stream(copy_stream(self._device, "to checkpoints")):
            yield

    def _event(self) -> "torch.cuda.Event | None":
        if self._device.type != "cuda":
            return None
        return torch.cuda.current_stream(self._device).record_event()
