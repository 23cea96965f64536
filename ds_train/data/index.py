"""Where each sample lies in a shard, and how large its pictures are. Built once, then cached."""

import hashlib
import os
import posixpath
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ds_train.data.images import is_image, upright_size
from ds_train.data.samples import Member
from ds_train.errors import UserError
from ds_train.files import cache_dir, replacing

INDEX_VERSION = 1


class ShardSummary(NamedTuple):
    path: Path
    num_samples: int
    digest: str
    """Of its members' names and sizes, so a shard that is moved or copied keeps it."""


class ShardIndex:
    def __init__(self, file: Path) -> None:
        with np.load(file, allow_pickle=False) as arrays:
            self._keys = arrays["keys"]  # [samples]
            self._first_member = arrays["first_member"]  # [samples + 1]
            self._fields = arrays["fields"]  # [members]
            self._members = arrays["members"]  # [members, 4], in the order of `Member`

    def __getitem__(self, row: int) -> tuple[str, dict[str, Member]]:
        rows = slice(*self._first_member[row : row + 2].tolist())
        members = map(Member._make, self._members[rows].tolist())
        return str(self._keys[row]), dict(zip(self._fields[rows].tolist(), members, strict=True))


def index_file(shard: Path) -> Path:
    try:
        status = shard.stat()
    except OSError as error:
        raise UserError(f"{shard} cannot be read: {error.strerror}.") from None
    identity = os.fsencode(f"{shard.resolve()}\n{status.st_size}\n{status.st_mtime_ns}")
    return cache_dir() / f"index-v{INDEX_VERSION}" / f"{hashlib.sha256(identity).hexdigest()}.npz"


def summarize(shard: Path) -> ShardSummary:
    """Indexes the shard, unless the cache already holds a readable index."""
    file = index_file(shard)
    try:
        return _read_summary(shard, file)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile):
        _write_index(shard, file)
        return _read_summary(shard, file)


def summarize_all(
    shards: Sequence[Path],
    processes: int,
    start: float = 0.0,
    announce: Callable[[str], None] = lambda _: None,
) -> list[ShardSummary]:
    """Ranks that share a cache split the indexing by each taking another `start`, from 0 to 1.

    They pass over what the others have finished, and need no collective that could time out.
    """
    first = int(start * len(shards))
    missing = [
        shard for shard in (*shards[first:], *shards[:first]) if not index_file(shard).exists()
    ]
    if missing:
        announce(f"Indexing {len(missing):,} shard(s). This happens once.")
    if min(processes, len(missing)) > 1:
        with ProcessPoolExecutor(min(processes, len(missing))) as pool:
            list(pool.map(summarize, missing))
    return [summarize(shard) for shard in shards]


def _read_summary(shard: Path, file: Path) -> ShardSummary:
    with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
        return ShardSummary(shard, int(arrays["num_samples"]), str(arrays["digest"]))


def _write_index(shard: Path, file: Path) -> None:
    samples = _group_by_sample(_scan(shard))
    if not samples:
        raise UserError(f"{shard} holds no samples. Remove it.")
    digest = hashlib.sha256()
    for key, members in samples:
        for field, member in members.items():
            digest.update(os.fsencode(f"{key}.{field}\n{member.num_bytes}\n"))
    with replacing(file) as scratch:
        np.savez_compressed(
            scratch,
            version=INDEX_VERSION,
            num_samples=len(samples),
            digest=digest.hexdigest(),
            keys=np.array([key for key, _ in samples]),
            first_member=np.cumsum([0, *(len(members) for _, members in samples)]),
            fields=np.array([field for _, members in samples for field in members]),
            members=np.array([row for _, members in samples for row in members.values()], np.int64),
        )


def _scan(shard: Path) -> list[tuple[str, Member]]:
    files = []
    try:
        with shard.open("rb") as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            entries = tar.getmembers()
            # tarfile stops without complaint at a damaged header, or at a cut between members.
            stream.seek(tar.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end marker")
            by_name = {posixpath.normpath(entry.name): entry for entry in entries}
            for entry in entries:
                if _is_sample_file(entry):
                    files.append((posixpath.normpath(entry.name), _locate(tar, entry, by_name)))
    except (tarfile.TarError, OSError) as error:
        raise UserError(
            f"{shard} is not a complete, uncompressed tar file ({error}). "
            "Copy it again, decompress it, or remove it."
        ) from None
    return files


def _is_sample_file(entry: tarfile.TarInfo) -> bool:
    *folders, name = posixpath.normpath(entry.name).split("/")
    top = folders[0] if folders else name
    is_metadata = top.startswith("__") and top.endswith("__")  # WebDataset's convention
    return not (entry.isdir() or is_metadata or name.startswith(".")) and "." in name


def _locate(
    tar: tarfile.TarFile, entry: tarfile.TarInfo, by_name: dict[str, tarfile.TarInfo]
) -> Member:
    content: tarfile.TarInfo | None = entry
    if entry.issym() or entry.islnk():
        folder = posixpath.dirname(entry.name) if entry.issym() else ""
        content = by_name.get(posixpath.normpath(posixpath.join(folder, entry.linkname)))
    if content is None or not content.isreg():
        raise UserError(
            f"{tar.name!s}: {entry.name} does not lead to a file in the shard. "
            "Pack it again with tar --dereference."
        )
    file = tar.extractfile(content) if is_image(entry.name) else None
    return Member(content.offset_data, content.size, *(upright_size(file) if file else (0, 0)))


def _group_by_sample(files: list[tuple[str, Member]]) -> list[tuple[str, dict[str, Member]]]:
    """As in WebDataset, a key ends at the first dot of a file's name, wherever the file lies.

    But `photo.1.jpg` with its own `photo.1.txt` is a sample, not a part of `photo`.
    """
    kinds = defaultdict(set)
    for name, _ in files:
        kinds[name.rpartition(".")[0]].add(is_image(name))
    samples: list[tuple[str, dict[str, Member]]] = []
    latest: dict[str, dict[str, Member]] = {}
    for name, member in files:
        key = name.rpartition(".")[0]
        if len(kinds[key]) < 2:
            key = name[: name.index(".", name.rfind("/") + 1)]
        field = name[len(key) + 1 :].lower()
        if key not in latest or field in latest[key]:  # joined tars may use a key again
            latest[key] = {}
            samples.append((key, latest[key]))
        latest[key][field] = member
    return samples
