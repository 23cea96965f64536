"""Lets another thread read a rank's state as it is between two steps."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from ds_train.nn.streams import copy_stream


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
