"""Row groups, and shards from servers without byte ranges, in a cache of bounded size."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from ds_train.errors import UserError
from ds_train.files import cache_file, replacing

LIMIT_VARIABLE, DEFAULT_GB = "DS_TRAIN_DOWNLOADS_GB", 100


def open_download(identity: str, download: Callable[[IO[bytes]], None]) -> IO[bytes]:
    """An open file stays readable, even if another process evicts it."""
    path = cache_file("downloads-v2", identity, ".data")
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # one process downloads, and the others wait
        with suppress(FileNotFoundError):
            os.utime(path)
            return path.open("rb")
        for abandoned in path.parent.glob(f".*-{path.name}"):  # by a process that was killed
            abandoned.unlink()
        with replacing(path) as scratch:
            with scratch.open("wb") as file:
                download(file)
            opened = scratch.open("rb")
    _evict(path.parent, kept=path)
    return opened


def limit_in_bytes() -> float:
    given = os.environ.get(LIMIT_VARIABLE, "").strip() or DEFAULT_GB
    with suppress(ValueError):
        if (gigabytes := float(given)) >= 0:
            return 1e9 * gigabytes
    raise UserError(f"{LIMIT_VARIABLE} should be a number of gigabytes, not '{given}'.")


def _evict(folder: Path, kept: Path) -> None:
    """The least recently used go first."""
    room = limit_in_bytes()
    with suppress(FileNotFoundError):  # another process is at it
        files = [(path.stat(), path) for path in folder.glob("[!.]*.data")]
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            if (room := room - status.st_size) < 0 and path != kept:
                path.unlink()
