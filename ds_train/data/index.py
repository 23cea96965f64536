"""Where each sample lies in a shard, and how large its pictures are. Built once, then cached."""

import hashlib
import io
import json
import os
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ds_train.data.caching import Builders, file_identity, read_or_build
from ds_train.data.columnar import Ragged
from ds_train.data.encoded import Header, Origin, mirrored_samples, read_header
from ds_train.data.records.images import is_image, upright_size
from ds_train.data.samples import Member
from ds_train.data.sources.locate import refuse_compressed
from ds_train.data.sources.remote import Url
from ds_train.errors import UserError
from ds_train.files import cache_file, replacing

INDEX_VERSION = 1
_COMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd"}


class ShardSummary(NamedTuple):
    path: Path | Url
    num_samples: int
    digest: str
    """Of its members' names and sizes, so a shard that is moved or copied keeps it."""
    damage: str = ""
    """Why it may hold less than it should."""
    cache: Header | None = None


class ShardIndex:
    def __init__(self, file: Path) -> None:
        with np.load(file, allow_pickle=False) as arrays:
            self._keys = arrays["keys"]  # [samples]
            self._first_member = arrays["first_member"]  # [samples + 1]
            self._fields = arrays["fields"]  # [members]
            self._members = arrays["members"]  # [members, 4], in the order of `Member`
            # Only the index of a table, or of a cache's shard, has these.
            self.problems = arrays.get("problems")  # [samples]
            self._identities = arrays.get("identities")  # [samples]

    def identities(self) -> np.ndarray:
        """[samples] numbers in [0, 1) that follow from each sample alone, wherever it lies."""
        if self._identities is not None:
            return self._identities
        return np.array([identity_of(os.fsencode(key)) for key in self._keys.tolist()])

    def sizes(self, rows: np.ndarray) -> Ragged:
        return Ragged.of_rows(self._members.reshape(-1, 4)[:, 2:], self._first_member, rows)

    def __getitem__(self, row: int) -> tuple[str, dict[str, Member]]:
        rows = slice(*self._first_member[row : row + 2].tolist())
        members = map(Member._make, self._members[rows].tolist())
        return str(self._keys[row]), dict(zip(self._fields[rows].tolist(), members, strict=True))


def identity_of(content: bytes) -> float:
    return int.from_bytes(hashlib.sha256(content).digest()[:6]) / 2**48


def index_file(shard: Path | Url) -> Path:
    return cache_file(f"index-v{INDEX_VERSION}", file_identity(shard))


def summarize(shard: Path | Url, allow_damaged: bool = False) -> ShardSummary:
    """Indexes the shard, unless the cache already holds a readable index."""
    file = index_file(shard)
    summary = read_or_build(lambda: _read_summary(shard, file), lambda: _index_tar(shard, file))
    if summary.damage and not allow_damaged:
        raise UserError(
            f"{shard} {summary.damage}. Copy it again, remove it, or give its source "
            "'allow_damaged: true'."
        )
    return summary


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


def _read_summary(shard: Path | Url, file: Path) -> ShardSummary:
    with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
        size, damage = int(arrays["num_samples"]), str(arrays.get("damage", ""))
        cache = Header(*json.loads(str(arrays["cache"]))) if "cache" in arrays else None
        return ShardSummary(shard, size, str(arrays["digest"]), damage, cache)


def _index_tar(shard: Path | Url, file: Path) -> None:
    try:
        with shard.open("rb") as stream:
            files, cut = _scan(shard, stream)
            if header := read_header(shard, stream):
                _index_mirror(header, mirrored_samples(shard, files, stream), cut, file)
                return
    except OSError as error:
        raise UserError(f"{shard} cannot be read: {error.strerror}.") from None
    samples = _group_by_sample(files)
    damage = "" if samples else "holds no samples"
    if cut:  # the last sample may have lost some of its files
        samples, damage = samples[:-1], f"is not a complete tar file ({cut})"
    digest = hashlib.sha256()
    for key, members in samples:
        for field, member in members.items():
            digest.update(os.fsencode(f"{key}.{field}\n{member.num_bytes}\n"))
    write_index(file, samples, digest.hexdigest(), damage=damage)


def _index_mirror(
    header: Header, samples: Sequence[tuple[Origin, dict[str, Member]]], cut: str, file: Path
) -> None:
    write_index(
        file,
        [(origin.key, members) for origin, members in samples],
        header.digest + (f"/{len(samples)}" if cut else ""),
        damage=f"is not a complete tar file ({cut})" if cut else "",
        problems=np.array([origin.problem for origin, _ in samples]),
        identities=np.array([origin.identity for origin, _ in samples]),
        cache=json.dumps(header),
    )


def _scan(shard: Path | Url, stream: IO[bytes]) -> tuple[list[tuple[str, Member]], str]:
    """Its samples' files, and what ended them early. One pass, as the shard may be far away."""
    head = stream.read(tarfile.BLOCKSIZE)
    stream.seek(0)
    for signature, tool in _COMPRESSORS.items():
        if head.startswith(signature) and b"ustar" not in head:
            raise refuse_compressed(shard, tool)
    entries: list[tuple[tarfile.TarInfo, Member]] = []
    cut = ""
    try:
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            for entry in tar:
                is_picture = entry.isreg() and is_image(entry.name)
                file = tar.extractfile(entry) if is_picture else None
                size = upright_size(file) if file else (0, 0)
                entries.append((entry, Member(entry.offset_data, entry.size, *size)))
            # tarfile stops without complaint at a damaged header, or at a cut between members.
            stream.seek(tar.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end marker")
    except tarfile.TarError as error:
        cut, end = str(error), stream.seek(0, os.SEEK_END)
        entries = [(entry, at) for entry, at in entries if at.offset + at.num_bytes <= end]
    regular = {posixpath.normpath(entry.name): at for entry, at in entries if entry.isreg()}
    files = []
    for entry, member in entries:
        if _is_sample_file(entry):
            found = member if entry.isreg() else _linked(entry, regular, stream)
            if found is None and not cut:
                raise UserError(
                    f"{shard}: {entry.name} does not lead to a file in the shard. "
                    "Pack it again with tar --dereference."
                )
            files += [(posixpath.normpath(entry.name), found)] if found else []
    return files, cut


def _is_sample_file(entry: tarfile.TarInfo) -> bool:
    *folders, name = posixpath.normpath(entry.name).split("/")
    top = folders[0] if folders else name
    is_metadata = top.startswith("__") and top.endswith("__")  # WebDataset's convention
    return not (entry.isdir() or is_metadata or name.startswith(".")) and "." in name


def _linked(link: tarfile.TarInfo, regular: dict[str, Member], stream: IO[bytes]) -> Member | None:
    folder = posixpath.dirname(link.name) if link.issym() else ""
    member = regular.get(posixpath.normpath(posixpath.join(folder, link.linkname)))
    if member and is_image(link.name) and not member.width:  # its target has another extension
        stream.seek(member.offset)
        return Member(*member[:2], *upright_size(io.BytesIO(stream.read(member.num_bytes))))
    return member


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
