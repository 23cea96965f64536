"""Lets one job at a time use a run folder, also where file locks do not reach other hosts."""

import atexit
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ValidationError

from ds_train.errors import UserError
from ds_train.files import replacing, try_lock
from ds_train.processes import is_running

logger = logging.getLogger(__name__)
JOB = ".job"
RENEW_SECONDS, EXPIRY_SECONDS = 1.0, 30.0
_MOST_CLOCK_SKEW = 3600  # a lease that looks older has expired, without being watched


class _Holder(BaseModel):
    token: str
    host: str
    machine: str
    """The boot and the container in which `pid` has its meaning."""
    pid: int
    started: float
    folder: int
    """Its inode, which a copy of the folder does not share."""

    @classmethod
    def this_process(cls, folder: Path) -> Self:
        machine = ""
        with suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            machine = f"{boot} {Path('/proc/self/ns/pid').readlink()}"
        return cls(
            token=uuid.uuid4().hex,
            host=socket.gethostname(),
            machine=machine,
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            folder=folder.stat().st_ino,
        )


class Lease:
    """The first rank names itself in `.job`, and touches that file for as long as it lives."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / JOB
        folder.mkdir(parents=True, exist_ok=True)
        self._lock()
        own = _Holder.this_process(folder)
        if holder := self._live_holder(own):
            raise self._taken(f" (process {holder.pid} on {holder.host})")
        self.text = own.model_dump_json()
        with replacing(self._file) as scratch:
            scratch.write_text(self.text)
        threading.Thread(target=self._renew, daemon=True).start()
        atexit.register(self._release)

    def check(self) -> None:
        """Before writing. A job that was suspended for long may have been taken for dead."""
        if not self._is_held():
            raise UserError(
                f"run.dir: another job has taken over {self._folder}, so this one ends."
            )

    def _is_held(self) -> bool:
        try:
            return self._file.read_text() == self.text
        except FileNotFoundError:
            return True

    def _lock(self) -> None:
        """Held until this process ends, however it ends. Forked workers do not hold it."""
        descriptor = os.open(self._folder / ".lock", os.O_WRONLY | os.O_CREAT, 0o666)
        if try_lock(descriptor) is False:
            raise self._taken()

    def _live_holder(self, own: _Holder) -> _Holder | None:
        holder, renewed = self._read()
        if holder is None:
            return None
        if own.machine and holder.machine == own.machine:
            is_other = holder.folder == own.folder and holder.pid != own.pid
            return holder if is_other and is_running(holder.pid, holder.started) else None
        logger.info(f"Checking whether the job on {holder.host} still has {self._folder}.")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.time() - renewed < _MOST_CLOCK_SKEW and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 2)
            if (now := self._read()) != (holder, renewed):
                return now[0]
        return None

    def _read(self) -> tuple[_Holder | None, float]:
        try:
            with self._file.open("rb") as file:  # opening makes NFS ask its server again
                return _Holder.model_validate_json(file.read()), os.fstat(file.fileno()).st_mtime
        except (FileNotFoundError, ValidationError):
            return None, 0

    def _renew(self) -> None:
        while True:
            time.sleep(RENEW_SECONDS)
            with suppress(OSError):
                if self._is_held():
                    os.utime(self._file)  # which needs no room on the disk

    def _release(self) -> None:
        with suppress(OSError):
            if self._is_held():
                os.truncate(self._file, 0)

    def _taken(self, by: str = "") -> UserError:
        return UserError(
            f"run.dir: another job is training in {self._folder}{by}. Stop it, or choose another "
            "folder."
        )
