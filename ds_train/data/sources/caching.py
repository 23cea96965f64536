"""Files that are worked out once from the data, in parallel, and then found in the cache."""

import logging
import multiprocessing
import shutil
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ds_train.data.sources.remote import Url
from ds_train.errors import UserError
from ds_train.files import replacing
from ds_train.processes import end_with_parent

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


def file_identity(path: Path | Url) -> str:
    if isinstance(path, Url):
        return path.identity()
    try:
        status = path.stat()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return f"{path.resolve()}\n{status.st_size}\n{status.st_mtime_ns}"


def read_or_build(read: Callable[[], Result], build: Callable[[], None]) -> Result:
    """A cached file that is missing or damaged is built again."""
    try:
        return read()
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        build()
        return read()


class Job(NamedTuple):
    file: Path
    write: Callable[[], None]


@dataclass(frozen=True)
class Builders:
    """Ranks split the work by each taking another `start`, from 0 to 1.

    They pass over what the others have finished, and need no collective that could time out.
    """

    processes: int = 1
    start: float = 0.0
    exchange: Path | None = None
    """A folder that all hosts see, through which those with caches of their own share files."""

    def build(self, jobs: Sequence[Job], doing: str = "") -> None:
        """`doing` is for the log, such as "Indexing"."""
        first = int(self.start * len(jobs))
        missing = [job for job in (*jobs[first:], *jobs[:first]) if not job.file.exists()]
        if missing and doing:
            logger.info(f"{doing} {len(missing):,} shard(s). This happens once.")
        if (processes := min(self.processes, len(missing))) <= 1:
            for job in missing:
                self._build(job)
            return
        # Forked, so that the jobs and the tokenizer behind them need not be sent.
        context, tasks = multiprocessing.get_context("fork"), (lambda n: self._build(missing[n]),)
        with ProcessPoolExecutor(processes, context, _inherit, tasks) as pool:
            try:
                list(pool.map(_call_inherited, range(len(missing))))
            except BaseException:  # or leaving the pool would wait for the shards under way
                for worker in multiprocessing.active_children():
                    worker.kill()
                raise

    def _build(self, job: Job) -> None:
        if job.file.exists():
            return
        shared = self.exchange and self.exchange / job.file.parent.name / job.file.name
        if shared and shared.exists():
            _copy(shared, job.file)
            return
        job.write()
        if shared:
            with suppress(OSError):  # the other hosts can still build it themselves
                _copy(job.file, shared)


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        shutil.copyfile(source, scratch)


_inherited: list[Callable[[int], None]] = []


def _inherit(function: Callable[[int], None]) -> None:
    end_with_parent()
    _inherited.append(function)


def _call_inherited(number: int) -> None:
    _inherited[-1](number)
