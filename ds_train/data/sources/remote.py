"""Shards at http(s) or fsspec URLs: read by byte range, or downloaded to a bounded cache.

http(s) goes through requests. fsspec's HTTP file system answers a ranged read with the entire file
where a server ignores ranges, and would bring aiohttp and its thread into each forked worker.
"""

import io
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from filelock import FileLock

from ds_train.errors import SourceError, UserError, first_line
from ds_train.files import cache_file, replacing
from ds_train.redaction import secrets_of, without_secrets

T = TypeVar("T")
PAUSES = (0.0, 0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30)  # before each retry, in seconds
_TIMEOUT_SECONDS = 30
_LEAST_READ, _MOST_READ = 2**13, 2**23  # while indexing
_WORTH_A_REQUEST = 2**16  # a smaller gap between wanted bytes is read through
_STAMPS = ("ETag", "etag", "Last-Modified", "LastModified", "generation", "blob_id", "mtime")
_SIGNATURE = re.compile(r"x-amz-|x-goog-|(sig|signature|token|expires|policy|s[et])=", re.I)
LIMIT_VARIABLE, DEFAULT_GB = "DS_TRAIN_DOWNLOADS_GB", 100


class _Facts(NamedTuple):
    size: int
    stamp: str
    has_ranges: bool


@dataclass(frozen=True)
class Url:
    address: str

    def __str__(self) -> str:
        """Without credentials or a signature, which logs should not hold, and which expire."""
        return without_secrets(self.address)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def reason(self, error: Exception) -> str:
        text = first_line(error)
        for secret in secrets_of(self.address):
            text = text.replace(secret, "...")
        return text

    @property
    def is_http(self) -> bool:
        return self.address.lower().startswith(("http://", "https://"))

    def size(self) -> int:
        if (facts := _facts(self)).size >= 0:
            return facts.size
        with self.open() as file:  # the server does not say
            return file.seek(0, io.SEEK_END)

    def identity(self) -> str:
        """A query may choose the shard, so only its signature is left out."""
        size, stamp, _ = _facts(self)
        pairs = self.address.partition("?")[2].split("&")
        query = [pair for pair in pairs if pair and not _SIGNATURE.match(pair)]
        return "\n".join([str(self), *query, str(size), stamp])

    def open(self, _mode: str = "rb") -> IO[bytes]:
        """For reading all its headers in order."""
        if not (facts := _facts(self)).has_ranges:
            return open_download(self.identity(), lambda file: _retrying(self, _download, file))
        return _Scanner(self, facts.size)  # type: ignore[return-value]

    def read(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """For each offset and length. Neighbours share a request."""
        if not _facts(self).has_ranges:
            with self.open() as file:
                return [os.pread(file.fileno(), length, offset) for offset, length in spans]
        start = min((offset for offset, _ in spans), default=0)
        stop = max(map(sum, spans), default=0)
        if stop - start > sum(length for _, length in spans) + _WORTH_A_REQUEST:
            return [self.between(offset, offset + length) for offset, length in spans]
        content = self.between(start, stop)
        return [content[offset - start :][:length] for offset, length in spans]

    def between(self, start: int, stop: int) -> bytes:
        return _retrying(self, _read_range, start, stop) if start < stop else b""


def matching(pattern: str) -> list[Url]:
    """An http(s) URL names one shard. Others may be folders, or have wildcards."""
    if (url := Url(pattern)).is_http:
        return [url]

    def listed(url: Url) -> list[str]:
        system, path = _file_system(url)
        paths = system.glob(f"{path}/**/*.tar" if system.isdir(path) else path)
        return [_beside(url, path, each) for each in sorted(paths) if "/._" not in each]

    if not (found := _retrying(url, listed)):
        raise SourceError(f"no file matches {url}.")
    return list(map(Url, found))


def _beside(url: Url, path: str, other: str) -> str:
    """The address of another path, with the host, credentials and chain that fsspec would drop."""
    first, *chain = url.address.split("::")
    before, found, _ = first.rpartition(path) if path else (first, True, "")
    own = before + other if found else _file_system(url)[0].unstrip_protocol(other)
    return "::".join([own, *chain])


def look_up(urls: Sequence[Url]) -> None:
    """Many at once, as each answer takes a round trip."""
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(_facts, urls))


class _Scanner(io.BufferedIOBase):
    """Reads ever more at once through small members, and little after skipping a large one."""

    def __init__(self, url: Url, size: int) -> None:
        self.name, self._url, self._size = str(url), url, size
        self._position = self._start = 0
        self._held, self._ahead = b"", _LEAST_READ

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start, held_stop = self._position, self._start + len(self._held)
        stop = self._size if size is None or size < 0 else min(start + size, self._size)
        if start >= stop:
            return b""
        if start < self._start or stop > held_stop:
            is_near = self._start <= start < held_stop + _WORTH_A_REQUEST
            self._ahead = min(2 * self._ahead, _MOST_READ) if is_near else _LEAST_READ
            kept = self._held[start - self._start :] if start >= self._start else b""
            end = min(max(stop, start + self._ahead), self._size)
            self._start, self._held = start, kept + self._url.between(start + len(kept), end)
        self._position = stop
        return self._held[start - self._start : stop - self._start]


def _retrying(url: Url, attempt: Callable[..., T], *arguments: Any) -> T:
    for pause in (*PAUSES, None):
        try:
            return attempt(url, *arguments)
        except UserError:
            raise
        except (FileNotFoundError, PermissionError) as error:
            problem = "does not exist" if isinstance(error, FileNotFoundError) else "is forbidden"
            raise UserError(f"{url} {problem}. Check its address and your credentials.") from None
        except Exception as error:  # each client library has errors of its own
            if pause is None:
                raise UserError(
                    f"{url} cannot be read, after {len(PAUSES)} retries: {url.reason(error)}"
                ) from None
            time.sleep(pause)
    raise AssertionError


@cache
def _facts(url: Url) -> _Facts:
    return _retrying(url, _ask_for_facts)


def _ask_for_facts(url: Url) -> _Facts:
    if not url.is_http:
        system, path = _file_system(url)
        info = system.info(path)
        return _Facts(info["size"], str(next(filter(None, map(info.get, _STAMPS)), "")), True)
    with _get(url, {"Range": "bytes=0-0"}) as response:  # a signed URL allows no HEAD
        stamp = next(filter(None, map(response.headers.get, _STAMPS)), "")
        if response.status_code == 200:
            return _Facts(int(response.headers.get("Content-Length", -1)), stamp, False)
        return _Facts(_whole_size(response), stamp, True)


def _read_range(url: Url, start: int, stop: int) -> bytes:
    if url.is_http:
        with _get(url, {"Range": f"bytes={start}-{stop - 1}"}) as response:
            if response.status_code == 200:
                raise OSError("the server ignored a byte range")
            if _whole_size(response) != _facts(url).size:
                raise UserError(f"{url} has changed during the run. Restore it.")
            content = response.content
    else:
        system, path = _file_system(url)
        # Those that read a range through an open file, as the Hub's does, would read 5 MB ahead.
        options = {} if system.async_impl else {"cache_type": "none"}
        content = system.cat_file(path, start=start, end=stop, **options)
    if len(content) != stop - start:
        raise OSError(f"it gave {len(content):,} of {stop - start:,} bytes")
    return content


def _download(url: Url, file: IO[bytes]) -> None:
    file.seek(0)
    file.truncate()
    with _get(url, {}) as response:
        file.writelines(response.iter_content(2**20))


def _whole_size(response: Any) -> int:
    return int(response.headers.get("Content-Range", "/0").rpartition("/")[2])


def _get(url: Url, headers: dict[str, str]) -> Any:
    session = _session(os.getpid(), threading.get_ident())
    headers = headers | {"Accept-Encoding": "identity"}
    response = session.get(url.address, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
    if (status := response.status_code) >= 400 and status != 416:  # that one is of an empty file
        response.close()
        kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
        raise kinds.get(status, OSError)(f"the server answered {status} {response.reason}")
    return response


@cache
def _session(_process: int, _thread: int) -> Any:
    """Connections are kept open, so they must not be shared."""
    import requests

    return requests.Session()


def _file_system(url: Url) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    try:
        return url_to_fs(url.address)
    except (ImportError, ValueError) as error:
        raise SourceError(f"{url}: {url.reason(error)}") from None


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
