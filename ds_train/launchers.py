"""The processes that started this one, which it must not outlive."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

STOP_SIGNALS: tuple[signal.Signals, ...] = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
    STOP_SIGNALS += (signal.SIGHUP,)
_PER_HOST = "deepspeed.launcher.launch"
_NAMES = {"ds-train", "ds_train", "deepspeed", "ds", "deepspeed.launcher.runner", _PER_HOST}
_NAMES |= {"torchrun", "torch.distributed.run"}


def find_launchers() -> list[psutil.Process]:
    """Only known ones count: a shell may start a rank in the background, and then end."""
    found, is_below_ssh = [], False
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            words = {Path(word).name for word in process.cmdline()[:4]}
            is_python = process.name().startswith("python") or process.name() in _NAMES
            is_ssh = is_below_ssh and "sshd" in process.name()
            if not ((is_python and words & _NAMES) or "multinode.sh" in words or is_ssh):
                break
            found.append(process)
            is_below_ssh = _PER_HOST in words
    return found


def has_chosen_threads() -> bool:
    """Whether OMP_NUM_THREADS is the user's. torchrun sets it to 1 for those who have not."""
    if os.environ.get("OMP_NUM_THREADS") == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):  # it gives the variables with which a process was started
            return "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ()
    return "OMP_NUM_THREADS" in os.environ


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
