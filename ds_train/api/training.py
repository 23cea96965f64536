"""`ds_train.fit`, and the run that it returns. Imports no torch."""

import os
import signal
import subprocess
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_train.errors import UserError
from ds_train.families import load_recipe
from ds_train.files import read_log
from ds_train.terminal import echo

_ERROR = "error: "


@dataclass(frozen=True)
class Run:
    """A run folder. It serves wherever a path does."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path).expanduser().absolute())

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return read_log(self.path / "metrics.jsonl")

    @property
    def validation(self) -> list[dict[str, Any]]:
        """The lines of `validation.jsonl`."""
        return read_log(self.path / "validation.jsonl")

    @property
    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        return sorted(self.path.glob("checkpoints/step-*[0-9]"))

    @property
    def best(self) -> Path | None:
        """The best checkpoint in validation."""
        link = self.path / "checkpoints" / "best"
        return link.resolve() if link.exists() else None


def fit(recipe: str | os.PathLike[str], *overrides: str, nproc: int | None = None) -> Run:
    """`ds-train train`. The same call resumes, and an interrupt saves before it is raised.

    The ranks are processes of their own, so a notebook can train again and again.
    """
    name = os.fspath(recipe)
    run = Run(load_recipe(name, overrides).run.path)
    flags = [] if nproc is None else [f"--nproc={nproc}"]
    command = [sys.executable, "-m", "ds_train", "train", *flags, "--", name, *overrides]
    modules = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONIOENCODING": "utf-8"}
    last_lines, interrupt = deque[str](maxlen=200), None
    # In a session of its own, as Ctrl-C would otherwise reach it twice.
    with subprocess.Popen(
        command,
        env=os.environ | modules,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        while process.returncode is None:
            try:
                for line in process.stdout or ():
                    last_lines.append(line)
                    echo(line.rstrip("\n"))
                process.wait()
            except KeyboardInterrupt as error:
                interrupt = error
                process.send_signal(signal.SIGINT)
    if interrupt:
        raise interrupt
    _, found, message = f"\n{''.join(last_lines)}".partition(f"\n{_ERROR}")
    if process.returncode == 2 and found:
        raise UserError(message.partition(f"\n{_ERROR}")[0].strip())
    if process.returncode:
        raise RuntimeError(f"training ended with status {process.returncode}. See its output.")
    return run
