"""Steps whose loss or gradients are not finite: which samples and parameters were involved."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ds_train.checkpoint.weights import stored_parameters
from ds_train.data.loader import MicroBatch
from ds_train.distributed import internals
from ds_train.distributed.internals import Engine
from ds_train.distributed.ranks import Ranks
from ds_train.family import Losses
from ds_train.recipe.train_schema import TrainSection


class BadSteps:
    """DeepSpeed skips such an update on every rank. Nothing here reads the device until then."""

    def __init__(self, engine: Engine, ranks: Ranks, settings: TrainSection) -> None:
        self._engine, self._ranks, self._settings = engine, ranks, settings
        self._passes: list[tuple[MicroBatch, Tensor, list[Tensor]]] = []
        self._parameters: list[str] = []
        self.in_a_row = 0
        internals.before_dropping_gradients(engine, self._note_parameters)

    def begin_step(self) -> None:
        self._passes, self._parameters = [], []

    def watched(self, loss: Any, losses: Losses, micro_batch: MicroBatch) -> Tensor:
        """An infinite loss may have finite gradients. The one returned does not."""
        sums = [values[0].detach() for values in losses.per_sample.values()]
        self._passes.append((micro_batch, loss.detach(), sums))
        return loss * torch.where(loss.isfinite(), 1.0, math.nan)

    @contextmanager
    def tracing(self, micro_batch: MicroBatch) -> Iterator[None]:
        if not self._settings.detect_anomaly:
            yield
            return
        try:
            with torch.autograd.set_detect_anomaly(True):
                yield
        except RuntimeError as error:
            error.add_note(f"The samples: {', '.join(key for _, key in micro_batch.names)}")
            raise

    def review(self, was_applied: bool) -> dict[str, Any] | None:
        """The record of the step just taken, if it was bad. Collective."""
        if was_applied:
            self.in_a_row = 0
        if was_applied or not self._passes:
            return None
        everyone = self._ranks.gather((*self._samples(), self._parameters))
        every_sample, suspects, parameters = (
            [*chain(*each)] for each in zip(*everyone, strict=True)
        )
        if not suspects and internals.loss_scaler_state(self._engine).get("cur_scale", 1) > 1:
            return None  # fp16 finds its loss scale by overflowing
        self.in_a_row += 1
        return {
            "cause": "loss" if suspects else "gradients",
            "samples": [
                {"shard": shard, "key": key} for shard, key in sorted(suspects or every_sample)
            ],
            "parameters": sorted(set(parameters)),
        }

    def _samples(self) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
        """All of this rank's, and those whose own loss, or else whose pass's, is not finite."""
        every_sample, suspects = list[tuple[str, str]](), list[tuple[str, str]]()
        for micro_batch, loss, sums in self._passes:
            every_sample += micro_batch.names
            if not loss.isfinite():
                is_bad = sum(sums, loss.new_zeros(len(micro_batch.names))).isfinite().logical_not()
                own = [micro_batch.names[place] for place in is_bad.nonzero()[:, 0].tolist()]
                suspects += own or micro_batch.names
        return every_sample, suspects

    def _note_parameters(self) -> None:
        self._parameters = self._parameters or [
            name
            for name, parameter in stored_parameters(self._engine.module).items()
            if (gradient := internals.own_gradient(self._engine, parameter)) is not None
            and not gradient.isfinite().all()
        ]
