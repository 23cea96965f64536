"""`--nproc`: ranks that each hold the whole model, and so never wait for one another."""

import gc
import itertools
import math
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

import torch

from ds_train.commands.inference.model import LoadedModel, ModelSpec, default_device
from ds_train.distributed.launch import has_chosen_threads
from ds_train.errors import UserError
from ds_train.family import EncoderUse, Family
from ds_train.processes import end_with_parent, usable_cores
from ds_train.terminal import log_to_terminal

T = TypeVar("T")
R = TypeVar("R")
Work = Callable[[LoadedModel, Iterable[T]], Iterable[R]]
_BATCHES_IN_A_SHARE = 4  # a share ends with a batch that runs half empty
_own_model: list[LoadedModel] = []  # of a rank, once it is loaded


def count_ranks(nproc: int | None, num_outputs: int, batch_size: int) -> int:
    """By default one for each GPU, as far as there are batches for them."""
    num_gpus = torch.cuda.device_count()
    if nproc and 0 < num_gpus < nproc:
        raise UserError(f"--nproc: this host has {num_gpus} GPU(s). Lower it.")
    wanted = min(nproc, num_outputs) if nproc else min(num_gpus, num_outputs // batch_size)
    return max(wanted, 1)


class Workers:
    """A lone rank is this process. The weights are read when there is work."""

    def __init__(self, spec: ModelSpec, family: Family[Any], use: EncoderUse, count: int) -> None:
        self._spec, self._family, self._use, self._count = spec, family, use, count
        self._model: LoadedModel | None = None
        self._pools: list[ProcessPoolExecutor] = []
        self._pids: list[Future[int]] = []

    def __enter__(self) -> Self:
        spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        for _ in range(self._count if self._count > 1 else 0):
            self._pools.append(ProcessPoolExecutor(1, spawn, end_with_parent))
            self._pids.append(self._pools[-1].submit(os.getpid))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for pool, pid in zip(self._pools, self._pids, strict=True):
            if error:  # or it would first finish its share
                with suppress(BrokenProcessPool, ProcessLookupError):
                    os.kill(pid.result(), signal.SIGKILL)
            pool.shutdown(cancel_futures=True)
        self._model = None
        gc.collect()  # the next checkpoint needs the device's memory

    def map(self, work: Work[T, R], items: Iterable[T], total: int) -> Iterator[R]:
        """In the order of the items, of which there are about `total`."""
        waiting = iter(items)
        if not (first := list(itertools.islice(waiting, 1))):
            return
        waiting = itertools.chain(first, waiting)
        if not self._pools:
            device = default_device()
            self._model = self._model or LoadedModel(self._spec, self._family, self._use, device)
            yield from work(self._model, waiting)
            return
        most = _BATCHES_IN_A_SHARE * self._family.recipe.sample.batch_size
        size = math.ceil(total / (self._count * math.ceil(total / (self._count * most))))
        shares = iter(lambda: list(itertools.islice(waiting, size)), [])
        pending, serve = deque[Future[list[R]]](), partial(_serve, self._spec, self._use, work)
        try:
            for rank, share in zip(itertools.cycle(range(self._count)), shares):
                pending.append(self._pools[rank].submit(serve, rank, self._count, share))
                if len(pending) == 2 * self._count:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        except BrokenProcessPool:
            raise UserError(
                "a rank has died, perhaps for lack of memory. Lower --nproc or sample.batch_size."
            ) from None


def _serve(
    spec: ModelSpec, use: EncoderUse, work: Work[T, R], rank: int, count: int, share: list[T]
) -> list[R]:
    if not _own_model:
        log_to_terminal(is_first_rank=False)
        if not has_chosen_threads():
            torch.set_num_threads(max(usable_cores() // count, 1))
        if (device := default_device(rank)).type == "cuda":
            torch.cuda.set_device(device)
        _own_model.append(LoadedModel(spec, spec.open_family(), use, device))
    return list(work(_own_model[0], share))
