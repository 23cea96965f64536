"""Runs one side of a case until it has logged enough steps, and compares the sides' losses."""

import json
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

Command = tuple[str, ...]
Line = dict[str, float]
FOLDER = "{folder}"  # in a command: where it writes metrics.jsonl
MAX_SECONDS = 900


class Failure(Exception):
    pass


class Run(NamedTuple):
    warm_up: list[Line]
    timed: list[Line]
    cpu_seconds: float
    """For each timed line, loader workers included."""

    @property
    def lines(self) -> list[Line]:
        return self.warm_up + self.timed


def run(command: Command, work: Path, warm_up: int, timed: int) -> Run:
    """The process is killed in mid-run, so its loader never idles and it saves nothing."""
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=work))
    command = tuple(part.replace(FOLDER, str(folder / "run")) for part in command)
    output, deadline = folder / "output.txt", time.monotonic() + MAX_SECONDS
    with output.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)

    def wait_for(count: int) -> tuple[list[Line], float]:
        while len(lines := _whole_lines(folder / "run/metrics.jsonl")) < count:
            if process.poll() is not None or time.monotonic() > deadline:
                tail = output.read_text(errors="replace")[-3000:]
                raise Failure(f"only {len(lines)} steps came of {shlex.join(command)}\n{tail}")
            time.sleep(0.02)
        family = [process, *process.children(recursive=True)]
        return list(map(json.loads, lines)), sum(_cpu_seconds(each) for each in family)

    try:
        first, started = wait_for(warm_up)
        lines, ended = wait_for(warm_up + timed)
    finally:
        if process.poll() is None:
            process.kill()  # its workers end with it
        process.wait()
    each = (ended - started) / max(len(lines) - len(first), 1)
    return Run(lines[:warm_up], lines[warm_up : warm_up + timed], each)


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


def _cpu_seconds(process: psutil.Process) -> float:
    try:
        return sum(process.cpu_times()[:2])
    except psutil.NoSuchProcess:  # a compiler's worker has just ended
        return 0.0
