"""Where each sample lies in a shard, and how large its pictures are. Built once, then cached."""

import hashlib
import os
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ds_train.data.caching import Builders, cache_file, file_identity, read_or_build
from ds_train.data.images import is_image, upright_size
from ds_train.data.samples import Member
from ds_train.errors import UserError
from ds_train.files import replacing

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
            # Only a table's index has these.
            self.problems = arrays.get("problems")  # [samples]
            self._identities = arrays.get("identities")  # [samples]

    def identities(self) -> np.ndarray:
        """[samples] numbers in [0, 1) that follow from each sample alone, wherever it lies."""
        if self._identities is not None:
            return self._identities
        return np.array([identity_of(os.fsencode(key)) for key in self._keys.tolist()])

    def __getitem__(self, row: int) -> tuple[str, dict[str, Member]]:
        rows = slice(*self._first_member[row : row + 2].tolist())
        members = map(Member._make, self._members[rows].tolist())
        return str(self._keys[row]), dict(zip(self._fields[rows].tolist(), members, strict=True))


def identity_of(content: bytes) -> float:
    return int.from_bytes(hashlib.sha256(content).digest()[:6]) / 2**48


def index_file(shard: Path) -> Path:
    return cache_file(f"index-v{INDEX_VERSION}", file_identity(shard))


def summarize(shard: Path) -> ShardSummary:
    """Indexes the shard, unless the cache already holds a readable index."""
    file = index_file(shard)
    return read_or_build(lambda: _read_summary(shard, file), lambda: _index_tar(shard, file))


def summarize_all(shards: Sequence[Path], processes: int, start: float = 0.0) -> list[ShardSummary]:
    return Builders(processes, start).map(summarize, shards, index_file, "Indexing")


def write_index(
    file: Path, samples: Sequence[tuple[str, dict[str, Member]]], digest: str, **more: Any
) -> None:
    with replacing(file) as scratch:
        np.savez_compressed(
            scratch,
            version=INDEX_VERSION,
            num_samples=len(samples),
            digest=digest,
            keys=np.array([key for key, _ in samples]),
            first_member=np.cumsum([0, *(len(members) for _, members in samples)]),
            fields=np.array([field for _, members in samples for field in members]),
            members=np.array([row for _, members in samples for row in members.values()], np.int64),
            **more,
        )


def _read_summary(shard: Path, file: Path) -> ShardSummary:
    with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
        return ShardSummary(shard, int(arrays["num_samples"]), str(arrays["digest"]))


def _index_tar(shard: Path, file: Path) -> None:
    samples = _group_by_sample(_scan(shard))
    if not samples:
        raise UserError(f"{shard} holds no samples. Remove it.")
    digest = hashlib.sha256()
    for key, members in samples:
        for field, member in members.items():
            digest.update(os.fsencode(f"{key}.{field}\n{member.num_bytes}\n"))
    write_index(file, samples, digest.hexdigest())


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
