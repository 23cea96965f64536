"""A starting run's layout: chosen once for all ranks, and advised on if it proves too large."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from ds_train.distributed.choice import Choice, Recompute
from ds_train.distributed.layout.advice import after_running_out
from ds_train.distributed.layout.auto import choose
from ds_train.distributed.layout.hardware import Hardware
from ds_train.distributed.layout.memory import Estimator
from ds_train.distributed.layout.workload import Workload
from ds_train.distributed.watchdog import Watchdog
from ds_train.errors import UserError
from ds_train.family import Family
from ds_train.recipe.zero.config import ZeroConfig

_IN_GENERATING = (
    "If that was in generating, lower the sizes in the recipe's sample section, or set "
    "'sample.prompts=[]' validation.examples=0."
)
_CUDA_ALLOCATION_FAILED = 2  # cudaErrorMemoryAllocation
# PyTorch raises these as plain runtime errors, with neither a class nor a code.
_UNTYPED = {"DefaultCPUAllocator": "host", "CUBLAS_STATUS_ALLOC_FAILED": "GPU"}
_NO_SETTING = "No layout is leaner. It needs more memory, smaller samples, or a run with LoRA."


class Tuner:
    def __init__(
        self,
        family: Family[Any],
        spare_family: Callable[[], Family[Any]],
        zero: ZeroConfig,
        workload: Workload,
        watchdog: Watchdog,
    ) -> None:
        """The first rank chooses, for the device that has the least memory. Collective."""
        self._watchdog, ranks = watchdog, watchdog.ranks
        own = Hardware.found(ranks.device, ranks.count, ranks.per_host)
        gib, name = min(watchdog.gather([own.gib, own.name]))
        hardware = replace(own, gib=gib, name=name)
        self._new_estimator = partial(Estimator, family, spare_family, zero, workload, hardware)
        chosen = choose(self._new_estimator()) if ranks.is_first else None
        values, self.reasons = watchdog.gather(chosen and [asdict(chosen.choice), chosen.reasons])[
            0
        ]
        self.choice = Choice(**values | {"recompute": Recompute(*values["recompute"])})

    @contextmanager
    def advising(self) -> Iterator[None]:
        """Inside it, running out of memory is a mistake that names its fix."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if (holder := _out_of_memory(error)) is None:
                raise
            traceback.clear_frames(error.__traceback__)  # which hold the activations
            phase, device = self._watchdog.phase, self._watchdog.ranks.device
            sentences = [f"the {holder} ran out of memory while {phase}."]
            if phase.startswith(("sampling", "validating")):
                sentences.append(_IN_GENERATING)
            if device.type == "cuda" and holder == "host":
                sentences.append("'ds-train check' lists what it holds.")
            else:
                sentences.append(self._advice())
            raise UserError(" ".join(sentences)) from None

    def _advice(self) -> str:
        tokens = max(self.choice.micro_batch_tokens // 4, 1)
        lines = [f"train.activation_checkpointing=true train.micro_batch_tokens={tokens}"]
        with suppress(Exception):  # a family's own code may not run on the meta device
            estimator = self._new_estimator()
            if not (need := estimator.need(self.choice)).gaps:
                lines = list(after_running_out(estimator, need))
        opening = "Start it again with one of these, which change no result:"
        return "\n  ".join([opening, *lines]) if lines else _NO_SETTING


def _out_of_memory(error: BaseException) -> str | None:
    """Whose memory has run out, if any."""
    if isinstance(error, MemoryError):
        return "host"
    code = getattr(error, "error_code", None)
    if isinstance(error, torch.OutOfMemoryError) or code == _CUDA_ALLOCATION_FAILED:
        return "GPU"
    return next((holder for mark, holder in _UNTYPED.items() if mark in str(error)), None)
