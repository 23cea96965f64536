"""What the trainer chooses for a recipe on H100s, and a micro-batch to count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch

from ds_train.checkpoint.pretrained import headers_only
from ds_train.commands.check.data import Data
from ds_train.commands.train.preflight import preflight
from ds_train.distributed import devices
from ds_train.distributed.choice import blocks_of
from ds_train.distributed.layout.auto import choose
from ds_train.distributed.layout.hardware import Hardware
from ds_train.distributed.layout.memory import Estimator, MemoryEstimate
from ds_train.distributed.layout.workload import tokens_of
from ds_train.errors import UserError
from ds_train.families import load_family

H100_GIB = 80


@dataclass(frozen=True)
class Plan:
    estimator: Estimator
    need: MemoryEstimate
    reasons: list[str]

    @classmethod
    def of(cls, name: str, overrides: Sequence[str], gpus: int, gib: float) -> "Plan":
        """As `ds-train check` would make it on a machine without a GPU."""
        recipe, zero = preflight(name, overrides)
        with headers_only():
            family = load_family(recipe, None)
        data = Data(family)
        if skipped := [each for each in data.survey.skipped if each.is_faulty]:
            raise UserError(f"{name} skips a stand-in sample: {skipped[0].reason}.")
        hardware = Hardware(1, 1, gib, "bf16", "H100").times(gpus)
        estimator = Estimator(family, lambda: family, zero, data.workload, hardware)
        choice, reasons = choose(estimator)
        need = estimator.need(choice)
        if need.gaps:  # the choice would be a careful one, and not that of a real run
            raise UserError(f"{name} cannot be estimated. {need.gaps[0]}")
        return cls(estimator, need, reasons)

    @property
    def dtype(self) -> torch.dtype:
        return devices.DTYPES[self.estimator.precision]

    @property
    def recomputed_blocks(self) -> dict[str, int]:
        total = len(blocks_of(self.need.meta_model.model, self.estimator.family))
        full = min(self.need.choice.recompute.full, total)
        selective = min(self.need.choice.recompute.selective, total - full)
        return {"full": full, "selective": selective, "of": total}

    def micro_batch(self, device: str, most_tokens: int | None = None) -> tuple[Any, int]:
        """The largest of the first steps, with that type of device's kernels, and its tokens."""
        limit = self.need.choice.micro_batch_tokens
        packing = self.estimator.workload.packing(
            min(limit, most_tokens or limit), self.need.gpus.count
        )
        train, precision = self.estimator.recipe.train, self.estimator.precision
        with patch.object(torch.cuda, "get_device_capability", lambda _: (9, 0)):
            kernels = self.need.choice.kernels(train, torch.device(device), precision)
        return kernels.applied_to(self.estimator.batch(packing.largest)), tokens_of(packing.largest)
