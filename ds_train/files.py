"""Reading people's text files, and writing files that are never seen half-written."""

import fcntl
import hashlib
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ds_train.errors import UserError


def known_encoding(name: str) -> str:
    try:
        b" ".decode(name, errors="ignore")
    except LookupError:
        raise ValueError(f"'{name}' is not a text encoding, such as cp1252 or utf-16.") from None
    return name


def decode(data: bytes, encoding: str | None = None) -> str:
    """The one place where bytes become text."""
    return data.decode(encoding or "utf-8").removeprefix("\ufeff")


def read_text(path: Path, encoding: str | None = None, fix: str = "Save it as UTF-8.") -> str:
    try:
        return decode(path.read_bytes(), encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not {encoding or 'UTF-8'} text. {fix}") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None


def read_log(path: Path) -> list[dict[str, Any]]:
    """The complete lines of a JSONL file that a run may be writing, or may not have begun."""
    text = read_text(path) if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1] if line]


def cache_path() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds_train"
    return Path(os.environ.get("DS_TRAIN_CACHE") or default)


def cache_dir() -> Path:
    """The same, once it exists."""
    folder = cache_path()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"{folder}: {error.strerror}. Set DS_TRAIN_CACHE to a writable folder."
        ) from None
    return folder


def cache_file(kind: str, identity: str, suffix: str = ".npz") -> Path:
    return cache_dir() / kind / f"{hashlib.sha256(os.fsencode(identity)).hexdigest()}{suffix}"


def disk_space(path: Path) -> tuple[int, int]:
    """The total and the free bytes of the disk that holds `path`, or would."""
    usage = shutil.disk_usage(next(p for p in (path, *path.absolute().parents) if p.exists()))
    return usage.total, usage.free


def unused_path(folder: Path, prefix: str, suffix: str = "") -> Path:
    """With the lowest number, from 1, between `prefix` and `suffix`."""
    paths = (folder / f"{prefix}{number}{suffix}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def try_lock(descriptor: int) -> bool | None:
    """None on a file system without locks, as some clusters mount theirs."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True


def flush_to_disk(path: Path) -> None:
    """Makes a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path to write, which takes the place of `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}-{path.name}")
    try:
        yield scratch
        flush_to_disk(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
