"""This process: its environment, its cores, and the processes that it watches."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from ds_train.files import cache_path

STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
    STOP_SIGNALS += (signal.SIGHUP,)
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def siblings(pids: Iterable[int]) -> list[psutil.Process]:
    """Those that this one's parent started. In another container, an id means something else."""
    wanted = set(pids)
    try:
        return [each for each in psutil.Process(os.getppid()).children() if each.pid in wanted]
    except psutil.Error:
        return []


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_running(pid: int, started: float) -> bool:
    """`started` tells the process from a later one with its id."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        is_same = abs(process.create_time() - started) < 2  # the clock may be adjusted
        return is_same and not has_ended(process)
    return False


def end_with_parent(_worker: int = 0) -> None:
    """For a worker, which would otherwise wait for ever once its rank has been killed.

    It ignores the signals that ask the whole job to stop, as the rank needs it until then.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def watch(parent: BaseProcess) -> None:
        while parent.is_alive():
            received = signal.sigtimedwait(STOP_SIGNALS, 0.2)
            if received and received.si_pid == parent.pid:
                break
        os._exit(0)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=(parent,), daemon=True).start()


def look_in_working_folder() -> None:
    """The deepspeed launcher finds modules there, so `ds-train` does too."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def set_default_environment() -> None:
    """A variable that the user has set stays as it is."""
    # Every pack has another size, so fixed segments fill with gaps that nothing fits.
    if os.environ.keys().isdisjoint(_ALLOCATOR_VARIABLES):
        os.environ[_ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"
    # The compiler's own choice lies in /tmp, which a reboot or the end of a cluster job empties.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_path() / "compiler"))


@contextmanager
def importing() -> Iterator[None]:
    """Libraries make millions of lasting objects, which each garbage collection would walk."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
