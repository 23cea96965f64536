"""This rank's share of the weights, the optimizer's moments and the EMA, by parameter name.

Everything is a view into DeepSpeed's own buffers: nothing is gathered to load or to save.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from ds_train.checkpoint.format import Checkpoint, Kind, Piece
from ds_train.checkpoint.weights import Weights, stored_parameters, stored_tensors
from ds_train.distributed import internals
from ds_train.distributed.internals import Engine
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.update_lock import UpdateLock

MOMENTS: tuple[Literal["exp_avg"], Literal["exp_avg_sq"]] = ("exp_avg", "exp_avg_sq")


class ShardedState:
    def __init__(self, engine: Engine, ranks: Ranks, ema_decay: float | None) -> None:
        self._engine = engine
        self._ranks = ranks
        self._tensors = stored_tensors(engine.module)
        self.shapes = {name: internals.full_shape(value) for name, value in self._tensors.items()}
        self.trained = [name for name, value in self._tensors.items() if value.requires_grad]
        self.frozen = stored_parameters(engine.module).keys() - self.trained

        optimizer = engine.basic_optimizer
        self._parts = {
            master: optimizer.param_groups[group]["part"]
            for master, group in internals.masters(engine)
        }
        self._adam = optimizer.state
        for master in self._parts:  # AdamW would create these at its first step, too late to load
            self._adam[master] = {moment: torch.zeros_like(master) for moment in MOMENTS}
            self._adam[master]["step"] = master.new_zeros(())
        self._ema_decay = ema_decay
        self._ema = {}
        if ema_decay is not None:
            self._ema = {master: torch.zeros_like(master) for master in self._parts}
        self._is_swapped = False
        self.updates = UpdateLock(ranks.device)
        optimizer.register_step_pre_hook(self.updates.begin_update)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return ("weights", *MOMENTS, "ema") if self._ema else ("weights", *MOMENTS)

    def load(self, kind: Kind, source: Weights) -> None:
        """Tensors that `source` lacks are left as they are; the EMA follows loaded weights."""
        for name, piece in self._pieces(kind):
            if name in source:
                source[name].read_into(piece.values, piece.start)
        if kind == "weights":
            internals.publish_masters(self._engine)
            for master, average in self._ema.items():
                average.copy_(master.data)

    def restore(self, checkpoint: Checkpoint) -> None:
        for kind in self.kinds:
            self.load(kind, checkpoint.read(kind))
        for master, part in self._parts.items():
            self._adam[master]["step"].fill_(checkpoint.manifest.adam_steps.get(part, 0))
        internals.restore_loss_scaler(self._engine, checkpoint.manifest.loss_scaler)

    def slices(self) -> dict[str, list[tuple[int, int, int]]]:
        """For each tensor, the rank, start and length of its pieces to save. Collective."""
        mine = {n: (p.start, len(p.values)) for n, p in self.pieces_to_save("weights").items()}
        slices: dict[str, list[tuple[int, int, int]]] = {}
        for rank, of_rank in enumerate(self._ranks.gather(mine)):
            for name, (start, length) in of_rank.items():
                slices.setdefault(name, []).append((rank, start, length))
        return slices

    def pieces_to_save(self, kind: Kind) -> dict[str, Piece]:
        """Over all ranks, these cover each element once."""
        pieces = {}
        for name, piece in self._pieces(kind):
            tensor = self._tensors[name]
            if not (tensor.requires_grad or internals.is_partitioned(tensor)):  # all ranks hold it
                share = math.ceil(len(piece.values) / self._ranks.count)
                start = self._ranks.rank * share
                piece = Piece(piece.values[start : start + share], start)
            if len(piece.values):
                pieces[name] = piece
        return pieces

    def adam_steps(self) -> dict[str, int]:
        return {part: int(self._adam[master]["step"]) for master, part in self._parts.items()}

    def loss_scaler(self) -> dict[str, float]:
        return internals.loss_scaler_state(self._engine)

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
                slices = master.data.split(2**24), average.split(2**24)
                for first, second in zip(*slices, strict=True):
                    held = first.clone()
                    first.copy_(second)
                    second.copy_(held)
            self._is_swapped = not self._is_swapped
        internals.publish_masters(self._engine)

    def _pieces(self, kind: Kind) -> Iterator[tuple[str, Piece]]:
        for name, tensor in self._tensors.items():
            if tensor.requires_grad:
                if fragment := internals.fragment(self._engine, tensor):
                    values = self._buffer(kind, fragment.master)[fragment.in_master]
                    yield name, Piece(values, fragment.start)
            elif kind == "weights" and internals.is_partitioned(tensor):
                yield name, Piece(*internals.partition(tensor, self._ranks.rank))
            elif kind == "weights":
                yield name, Piece(tensor.data.view(-1), 0)

    def _buffer(self, kind: Kind, master: Tensor) -> Tensor:
        if kind in MOMENTS:
            return self._adam[master][kind]
        return self._ema[master] if (kind == "ema") != self._is_swapped else master.data
