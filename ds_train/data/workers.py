"""Notices a dead loader process, but only while the rank waits for data.

PyTorch raises its error at any instant, even in the middle of an update, which leaves nothing to
save. Without that error, a rank would wait for ever for the rest of a half-sent micro-batch.
"""

import multiprocessing
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import TypeVar

from ds_train.errors import UserError

T = TypeVar("T")


class _Died(BaseException):
    """No `except Exception` on the way may take it for a bad sample."""


class LoaderProcesses:
    def __init__(self) -> None:
        self._processes: set[BaseProcess] = set()

    def start(self, loader: Iterable[T]) -> Iterator[T]:
        before = set(multiprocessing.active_children())
        results = iter(loader)
        self._processes |= set(multiprocessing.active_children()) - before
        if self._can_watch:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # in place of PyTorch's handler
        return results

    def watching(self, items: Iterator[T]) -> Iterator[T]:
        while True:
            with self.watched():
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item

    @contextmanager
    def watched(self) -> Iterator[None]:
        if not self._can_watch:
            yield
            return
        try:
            try:
                signal.signal(signal.SIGCHLD, self._check)
                self._check()
                yield
            finally:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        except (_Died, Exception):  # its descriptors and its pipe may fail first
            if (status := self._failure()) is None:
                raise
            how = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else "failed"
            raise UserError(
                f"a loader worker {how}. If the host ran out of memory, lower data.workers or "
                "data.max_pixels. Start the same command again to resume."
            ) from None

    @property
    def _can_watch(self) -> bool:
        return bool(self._processes) and threading.current_thread() is threading.main_thread()

    def _failure(self) -> int | None:
        return next(filter(None, (process.exitcode for process in self._processes)), None)

    def _check(self, *_: object) -> None:
        if self._failure():
            raise _Died
