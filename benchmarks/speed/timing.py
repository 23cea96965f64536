"""Runs the sides of a case until they have logged enough steps, and compares their losses."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP
from typing import Any, NamedTuple

import psutil

Command = tuple[str, ...]
Line = dict[str, float]
FOLDER = "{folder}"  # in a command: where it writes metrics.jsonl
DS_TRAIN = (sys.executable, "-m", "ds_train")
AUTO_LAYOUT = ("train.micro_batch_tokens=auto", "train.activation_checkpointing=auto")
MAX_SECONDS = 900
RATES = {"samples_per_second", "tokens_per_second", "mfu"}


class Failure(Exception):
    pass


class Run(NamedTuple):
    warm_up: list[Line]
    timed: list[Line]
    cpu_seconds: float
    """For each timed line, loader workers included."""
    summary: str
    """What it printed besides its steps, such as the layout that it chose."""

    @property
    def lines(self) -> list[Line]:
        return self.warm_up + self.timed


class Side:
    """A process that is killed in mid-run, so its loader never idles and it saves nothing."""

    def __init__(self, command: Command, work: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="run-", dir=work))
        self.command = [part.replace(FOLDER, str(self.folder / "run")) for part in command]
        with (self.folder / "output.txt").open("w") as file:
            self.process = psutil.Popen(self.command, stdout=file, stderr=subprocess.STDOUT)
        self.lines: list[Line] = []
        self._lines_before, self._cpu_seconds_before = 0, 0.0

    def warm_up(self, count: int) -> None:
        self.wait_for(count)
        self._lines_before, self._cpu_seconds_before = len(self.lines), self.cpu_seconds()

    def wait_for(self, count: int) -> list[Line]:
        """Returns the new lines, once there are `count` in all."""
        deadline = time.monotonic() + MAX_SECONDS
        while len(lines := _whole_lines(self.folder / "run/metrics.jsonl")) < count:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise Failure(
                    f"only {len(lines)} steps came of {shlex.join(self.command)}, whose exit "
                    f"status is {self.process.poll()}\n{self.output()[-3000:]}"
                )
            time.sleep(0.005)
        self.lines += (new := list(map(json.loads, lines[len(self.lines) :])))
        return new

    def take_step(self) -> None:
        """From a pause to the next one. The process's own clock would count the pause."""
        started = time.perf_counter()
        self.signal(SIGCONT)
        new = self.wait_for(len(self.lines) + 1)
        self.signal(SIGSTOP)
        seconds = (time.perf_counter() - started) / len(new)
        for line in new:
            for rate in line.keys() & RATES:
                line[rate] *= line["step_seconds"] / seconds
            line["step_seconds"] = seconds

    def signal(self, number: int) -> None:
        self._for_each(lambda process: process.send_signal(number))

    def cpu_seconds(self) -> float:
        return sum(self._for_each(lambda process: sum(process.cpu_times()[:2])))

    def result(self, warm_up: int, timed: int) -> Run:
        spent = self.cpu_seconds() - self._cpu_seconds_before
        each = spent / max(len(self.lines) - self._lines_before, 1)
        summary = [line for line in self.output().splitlines() if not line.startswith("step ")]
        lines = self.lines[:warm_up], self.lines[warm_up : warm_up + timed]
        return Run(*lines, each, "\n".join(summary))

    def output(self) -> str:
        return (self.folder / "output.txt").read_text(errors="replace")

    def close(self) -> None:
        self.signal(SIGKILL)
        self.process.wait()

    def _for_each(self, action: Callable[[psutil.Process], Any]) -> list[Any]:
        """Loader and compiler workers included, which may end at any moment."""
        processes, results = [self.process], []
        with suppress(psutil.NoSuchProcess):
            processes += self.process.children(recursive=True)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                results.append(action(process))
        return results


def run(command: Command, work: Path, warm_up: int, timed: int) -> Run:
    with closing(Side(command, work)) as side:
        try:
            side.warm_up(warm_up)
            side.wait_for(warm_up + timed)
        except KeyboardInterrupt:  # as at a stage's deadline, when this is all that there is
            so_far = f"Interrupted: {shlex.join(side.command)}\n{side.output()[-3000:]}"
            raise KeyboardInterrupt(so_far) from None
        return side.result(warm_up, timed)


def run_in_turns(commands: Iterable[Command], work: Path, warm_up: int, timed: int) -> list[Run]:
    """A step each, while the other is paused, so that a host's changing speed meets both alike."""
    with ExitStack() as stack:
        sides = []
        for command in commands:
            sides.append(side := stack.enter_context(closing(Side(command, work))))
            side.warm_up(warm_up)
            side.signal(SIGSTOP)
        for _ in range(timed):
            for side in sides:
                side.take_step()
        return [side.result(warm_up, timed) for side in sides]


def check_same_training(ours: list[Line], baseline: list[Line], precision: str) -> float:
    """Returns the largest relative difference.

    Random weights give about the same loss under any mask, so the gradient's norm must agree too.
    In fp32, later steps show that the updates do. In bf16 their rounding soon parts the runs.
    """
    steps, tolerance = (3, 1e-3) if precision == "fp32" else (1, 5e-2)
    differences = []
    for step in range(steps):
        for key in ("loss", "grad_norm"):
            mine, theirs = (float(side[step][key] or "nan") for side in (ours, baseline))
            differences.append(abs(mine - theirs) / abs(theirs))
            if not differences[-1] <= tolerance:
                raise Failure(
                    f"the two sides do not train alike: at step {step + 1}, our {key} is "
                    f"{mine:.6g} and the baseline's is {theirs:.6g}."
                )
    return max(differences)


def _whole_lines(file: Path) -> list[str]:
    return file.read_text().split("\n")[:-1] if file.exists() else []
