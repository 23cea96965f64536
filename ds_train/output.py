"""The folder or file that a command writes. What it holds is complete, or is named as partial."""

import re
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ds_train.errors import UserError
from ds_train.files import try_lock

_PARTIAL = r"\.partial-[0-9a-f]{12}"
_LOCK = ".lock"
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def is_empty(folder: Path) -> bool:
    """A freshly formatted disk is too, and so is a folder that does not exist."""
    if not folder.is_dir():
        return not folder.exists()
    ignored = rf"lost\+found|{re.escape(folder.name)}{_PARTIAL}"
    return all(re.fullmatch(ignored, path.name) for path in folder.iterdir())


def not_empty(folder: Path) -> UserError:
    return UserError(f"{folder} is not an empty folder. Name a new one.")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose content appears at `path` once it is complete.

    It lies inside a folder that exists, as that may be a mount point. Only SIGKILL leaves it
    behind, in plain view, and the next command with this `path` removes it.
    """
    path = path.resolve()
    if not is_empty(path):
        raise not_empty(path)
    is_inside = path.exists()
    with _scratch_folder(path, path if is_inside else path.parent) as (scratch, lock):
        yield scratch
        (scratch / _LOCK).unlink()
        lock.close()  # or a network file system would keep it, under a hidden name
        if not is_empty(path):
            raise not_empty(path)
        if is_inside:
            _move_up(scratch)
        else:
            scratch.replace(path)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a scratch folder. The one file in it with the suffix of `path` then becomes `path`."""
    path = path.absolute()
    _check_new_file(path)
    with _scratch_folder(path, path.parent) as (scratch, _):
        yield scratch
        (file,) = scratch.glob(f"*{path.suffix.lower()}")
        _check_new_file(path)
        file.replace(path)


def _check_new_file(path: Path) -> None:
    if path.exists():
        raise UserError(f"{path} exists. Name a new file.")


@contextmanager
def _scratch_folder(path: Path, parent: Path) -> Iterator[tuple[Path, IO[str]]]:
    _remove_abandoned(path)
    scratch = parent / f"{path.name}.partial-{uuid.uuid4().hex[:12]}"
    with _unwinding_on_signals():
        try:
            scratch.mkdir(parents=True)
            with (scratch / _LOCK).open("w") as lock:
                try_lock(lock.fileno())
                yield scratch, lock
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _move_up(scratch: Path) -> None:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [*_ENDING_SIGNALS, signal.SIGINT])
    try:
        for entry in sorted(scratch.iterdir()):
            entry.rename(scratch.parent / entry.name)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _remove_abandoned(path: Path) -> None:
    for lock in (*path.glob(f"*.partial-*/{_LOCK}"), *path.parent.glob(f"*.partial-*/{_LOCK}")):
        if not re.fullmatch(re.escape(path.name) + _PARTIAL, lock.parent.name):
            continue
        with lock.open("a") as file:
            is_free = try_lock(file.fileno())
        if is_free:
            shutil.rmtree(lock.parent)
        elif is_free is not None:
            raise UserError(
                f"another command is writing {path}. Wait for it, or name a new folder."
            )


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Those that would end the process on the spot run its `finally` blocks first."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in _ENDING_SIGNALS if is_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
