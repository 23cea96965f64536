"""Runs `evaluation.command` for checkpoints, in processes that may outlive the run."""

import logging
import os
import re
import signal
import socket
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, ValidationError

from ds_train.checkpoint.format import checkpoint_path
from ds_train.errors import UserError, first_line
from ds_train.files import replacing
from ds_train.processes import is_running
from ds_train.recipe.option_schema import EvaluationSection

logger = logging.getLogger(__name__)
RESULTS = "eval_results"
JOBS_VERSION = 1
# With these, a command would take itself for a rank of this run, or a part of its allocation.
_OF_THIS_RUN = re.compile(
    r"((LOCAL|GROUP|ROLE|CROSS|NODE)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME|HANDOVER"
    r"|MASTER_(ADDR|PORT)|WANDB_SERVICE|(TORCHELASTIC|OMPI_COMM|PMIX?|SRUN)_.*"
    r"|SLURM_(?!CONF|JWT|CLUSTERS).*"
)


class _Job(BaseModel):
    state: Literal["waiting", "running", "done", "failed", "killed"] = "waiting"
    process: tuple[str, int, float] | None = None
    """Its host, its id and when it was created."""


class _Record(BaseModel):
    version: int = JOBS_VERSION
    jobs: dict[int, _Job] = {}


class Jobs:
    """By their checkpoints' steps. `jobs.json` carries them to the next start of the run."""

    def __init__(self, settings: EvaluationSection, run: Path) -> None:
        self._settings, self._run = settings, run.absolute()
        self._folder = run / RESULTS
        self._jobs = _read_record(self._folder / "jobs.json")
        self._children: dict[int, subprocess.Popen[bytes]] = {}

    @property
    def unfinished(self) -> list[int]:
        return self._steps("running") + self._steps("waiting")

    def resume(self, step: int, is_wanted: bool, evaluated: Collection[int]) -> None:
        """Takes up what was cut short, and a wanted latest checkpoint unless that has gone well."""
        self._jobs = {at: job for at, job in self._jobs.items() if at <= step}
        if is_wanted and (step not in self._jobs or self._jobs[step].state == "failed"):
            self._jobs[step] = _Job()
        for at in self.unfinished + self._steps("killed"):
            if not _is_alive(self._jobs[at]):
                is_due = at not in evaluated and self._checkpoint(at).exists()
                self._jobs[at] = _Job(state="waiting" if is_due else "done")
        self._write_record()

    def add(self, step: int) -> None:
        self._jobs[step] = _Job()
        self._write_record()

    def advance(self) -> list[int]:
        """Starts the commands that there is room for. Returns the steps of those just done."""
        ended = [step for step in self._steps("running") if self._has_ended(step)]
        room = self._settings.at_once - len(self._steps("running"))
        starting = self._steps("waiting")[: max(room, 0)]
        for step in starting:
            self._start(step)
        if ended or starting:
            self._write_record()
        return [step for step in ended if self._jobs[step].state == "done"]

    def _start(self, step: int) -> None:
        results = self._run / RESULTS / f"step_{step}.json"
        command = self._settings.filled(
            checkpoint=self._checkpoint(step), step=step, results=results, run=self._run
        )
        try:
            with self._log(step).open("ab") as log:
                child = self._children[step] = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    env={k: v for k, v in os.environ.items() if not _OF_THIS_RUN.fullmatch(k)},
                    start_new_session=True,  # out of Ctrl-C's reach
                )
        except (OSError, ValueError) as error:
            self._jobs[step] = _Job(state="failed")
            logger.info(f"The evaluation of step {step:,} cannot start: {first_line(error)}")
            return
        process = socket.gethostname(), child.pid, psutil.Process(child.pid).create_time()
        self._jobs[step] = _Job(state="running", process=process)
        logger.info(f"Evaluating step {step:,}, with its output in {self._log(step)}")

    def _has_ended(self, step: int) -> bool:
        child = self._children.get(step)  # none, if an earlier start of the run began it
        if child.poll() is None if child else _is_alive(self._jobs[step]):
            return False
        status = self._children.pop(step).returncode if child else 0
        self._jobs[step] = _Job(state="killed" if status < 0 else "failed" if status else "done")
        if status:
            how = f"status {status}" if status > 0 else f"a signal ({signal.strsignal(-status)})"
            logger.info(f"The evaluation of step {step:,} ended with {how}. See {self._log(step)}")
        return True

    def _steps(self, state: str) -> list[int]:
        return sorted(step for step, job in self._jobs.items() if job.state == state)

    def _checkpoint(self, step: int) -> Path:
        return checkpoint_path(self._run / "checkpoints", step)

    def _log(self, step: int) -> Path:
        return self._folder / f"step_{step}.log"

    def _write_record(self) -> None:
        with replacing(self._folder / "jobs.json") as scratch:
            scratch.write_text(_Record(jobs=self._jobs).model_dump_json())


def _read_record(path: Path) -> dict[int, _Job]:
    try:
        record = _Record.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return {}
    if record.version > JOBS_VERSION:
        raise UserError(f"{path} has format {record.version}. Upgrade ds_train.")
    return record.jobs


def _is_alive(job: _Job) -> bool:
    """One on another host cannot be seen, and is taken for dead."""
    if job.process is None:
        return False
    host, pid, started = job.process
    return host == socket.gethostname() and is_running(pid, started)
