"""Runs ds_train's commands for the benchmarks, as a user would."""

import json
import subprocess
import sys
import time
from pathlib import Path

DS_TRAIN = [sys.executable, "-m", "ds_train"]


def timed(*command: object, cwd: Path | None = None, quiet: bool = False) -> float:
    """The command's wall time in seconds."""
    started = time.monotonic()
    output = subprocess.DEVNULL if quiet else None
    subprocess.run([str(part) for part in command], check=True, cwd=cwd, stdout=output)
    return time.monotonic() - started


def timed_on_two_ranks(work: Path, recipe: object, *overrides: str) -> float:
    """Trains into `work`/run, through DeepSpeed's launcher and a hostfile."""
    (work / "hostfile").write_text("localhost slots=2\n")
    return timed(
        *(Path(sys.executable).with_name("deepspeed"), "--hostfile", "hostfile"),
        *("--no_ssh_check", "--master_addr", "127.0.0.1", "--module", "ds_train.train"),
        *("--recipe", recipe, "run.dir=run", *overrides),
        cwd=work,
    )


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def new_folder(path: Path) -> Path:
    if path.exists():
        sys.exit(f"{path} exists, and a resumed run would spoil the figures. Remove it first.")
    path.mkdir(parents=True)
    return path.absolute()
