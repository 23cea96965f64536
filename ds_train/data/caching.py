"""Files that are worked out once from the data, in parallel, and then found in the cache."""

import multiprocessing
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ds_train.data.sources.remote import Url
from ds_train.errors import UserError
from ds_train.launchers import end_with_parent

Item = TypeVar("Item")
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
    except (OSError, EOFError, ValueError, zipfile.BadZipFile):
        build()
        return read()


@dataclass(frozen=True)
class Builders:
    """Ranks that share a cache split the work by each taking another `start`, from 0 to 1.

    They pass over what the others have finished, and need no collective that could time out.
    """

    processes: int = 1
    start: float = 0.0
    announce: Callable[[str], None] = lambda _: None

    def map(
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        file_of: Callable[[Item], Path],
        doing: str,
    ) -> list[Result]:
        """`function` is quick for an item whose file exists, and otherwise writes that file."""
        first = int(self.start * len(items))
        missing = [item for item in (*items[first:], *items[:first]) if not file_of(item).exists()]
        if missing:
            self.announce(f"{doing} {len(missing):,} shard(s). This happens once.")
        if (processes := min(self.processes, len(missing))) > 1:
            # Forked, so that `function` and the tokenizer behind it are not sent with each item.
            context = multiprocessing.get_context("fork")
            with ProcessPoolExecutor(processes, context, _inherit, (function,)) as pool:
                try:
                    list(pool.map(_call_inherited, missing))
                except BaseException:  # or leaving the pool would wait for the shards under way
                    for worker in multiprocessing.active_children():
                        worker.kill()
                    raise
        else:
            for item in missing:
                function(item)
        return [function(item) for item in items]


_inherited: list[Callable[[Any], Any]] = []


def _inherit(function: Callable[[Any], Any]) -> None:
    end_with_parent()
    _inherited.append(function)


def _call_inherited(item: Any) -> None:
    _inherited[-1](item)
