"""Runs commands side by side until a deadline, and leaves none of their processes behind."""

import ctypes
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

GRACE_SECONDS = 15  # between SIGINT and SIGKILL, in which pytest prints its failures
_PR_SET_CHILD_SUBREAPER = 36


class Job(NamedTuple):
    name: str
    command: tuple[str, ...]


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


class _Running:
    def __init__(self, job: Job, log: Path) -> None:
        self.name, self.log, self.started = job.name, log, time.monotonic()
        with log.open("w") as file:
            # In a process group of its own, or Ctrl-C would interrupt it a second time.
            self.process = subprocess.Popen(
                job.command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
            )

    def outcome(self, verdict: str) -> Outcome:
        output = self.log.read_text(errors="replace")
        return Outcome(self.name, verdict, time.monotonic() - self.started, output)


def run_jobs(
    jobs: Iterable[Job], seconds: float, at_once: int, work: Path, report: Callable[[Outcome], None]
) -> None:
    """Reports each job as it ends. Afterwards, this process has no descendants at all."""
    # Orphans, such as the ranks of a killed launcher, then stay among the descendants.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    deadline = time.monotonic() + seconds - GRACE_SECONDS
    waiting, running = list(enumerate(jobs)), list[_Running]()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                number, job = waiting.pop(0)
                running.append(_Running(job, work / f"{number}.txt"))
            time.sleep(0.1)
            for each in [each for each in running if each.process.poll() is not None]:
                running.remove(each)
                report(each.outcome("FAILED" if each.process.returncode else "passed"))
    finally:
        _end([each.process for each in running])
        for each in running:
            report(each.outcome("CUT SHORT"))
        for _, job in waiting:
            report(Outcome(job.name, "NOT STARTED", 0, ""))


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.send_signal(signal.SIGINT)
    limit = time.monotonic() + GRACE_SECONDS - 5  # a killed process takes a while to free its GPU
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(limit - time.monotonic(), 0))
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=4)
