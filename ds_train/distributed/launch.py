"""Starts the ranks of `ds-train train --nproc N`, and recognises launchers. Imports no torch."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ds_train.errors import UserError
from ds_train.processes import STOP_SIGNALS
from ds_train.terminal import echo_error

_PER_HOST = "deepspeed.launcher.launch"
_NAMES = {"ds-train", "ds_train", "deepspeed", "ds", "deepspeed.launcher.runner", _PER_HOST}
_NAMES |= {"torchrun", "torch.distributed.run"}

GRACE_SECONDS = 30
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OTHER_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def is_launched() -> bool:
    """Whether a launcher has made this process one rank of a run."""
    missing = [name for name in _RANK_VARIABLES if name not in os.environ]
    # Such processes would each train alone, and all on the first GPU.
    others = [name for name in _OTHER_LAUNCHERS if os.environ.get(name, "1") != "1"]
    if missing and (others or "RANK" in os.environ):
        raise UserError(
            f"{[*others, 'RANK'][0]} is set, but not {', '.join(missing)}. Start the ranks with "
            "deepspeed's default launcher or with torchrun, or set those variables."
        )
    return not missing


def _free_port() -> int:
    """Below those that the kernel hands out, as a connection could take one before the ranks do."""
    for port in random.SystemRandom().sample(range(10_000, 32_768), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port
    raise UserError("no port is free for the ranks to meet at.")


def local_environments(num_ranks: int) -> list[dict[str, str]]:
    """The variables that the deepspeed launcher would give each rank."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
    shared |= {"WORLD_SIZE": str(num_ranks), "LOCAL_SIZE": str(num_ranks)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(num_ranks)]


def run_ranks(num_ranks: int, arguments: Sequence[str]) -> int:
    """Returns the exit status of the first rank to fail, or 0. No rank is left running."""
    command = [sys.executable, "-m", "ds_train.train", *arguments]
    ranks: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, pass_on)
    try:
        for environment in local_environments(num_ranks):
            ranks.append(subprocess.Popen(command, env=os.environ | environment))
        while not any(statuses := [rank.poll() for rank in ranks]) and None in statuses:
            time.sleep(0.1)
        failure = next(filter(None, statuses), 0)
        if failure < 0:
            cause = signal.strsignal(-failure)
            echo_error(f"Rank {statuses.index(failure)} was ended by a signal: {cause}")
            pass_on(signal.SIGTERM, None)  # for those that still wait to meet it
        # The host's first rank names the cause. If it has died without a word, the next one does.
        speaker = ranks[min(int(statuses[0] is not None and failure < 0), num_ranks - 1)]
        with suppress(subprocess.TimeoutExpired):
            speaker.wait(GRACE_SECONDS)
        return failure if failure >= 0 else 128 - failure  # negative: ended by a signal
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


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
