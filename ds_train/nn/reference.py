"""The model that a run started from: a frozen copy of its trained parameters, and of no others."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Reference:
    def __init__(
        self,
        model: nn.Module,
        held: Mapping[str, Tensor],
        release: Callable[[bool], None] = lambda _: None,
    ) -> None:
        """`held` are the parameters, or under ZeRO-3 their partitions. `release` then drops what
        has been gathered from those, and is told whether the reference has just run."""
        self._held, self._release = held, release
        self.values = {
            name: torch.empty_like(each, requires_grad=False, pin_memory=each.is_pinned())
            for name, each in held.items()
        }
        vars(model)["reference"] = self

    @torch.no_grad()
    def take_current(self) -> None:
        for name, each in self._held.items():
            self.values[name].copy_(each)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Only pointers change, so a checkpoint may be written meanwhile."""
        trained = {name: each.data for name, each in self._held.items()}
        self._point_at(self.values)
        with torch.no_grad():
            yield
        self._point_at(trained)

    def _point_at(self, values: Mapping[str, Tensor]) -> None:
        self._release(values is not self.values)
        for name, each in self._held.items():
            each.data = values[name]


def as_reference(model: Any) -> AbstractContextManager[None]:
    """Inside, the model or its engine computes as it did at the start, without gradients."""
    return model.reference.in_use()
