"""Reads WebDataset shards: uncompressed tar files, on a disk or at a URL."""

import glob
import hashlib
import io
import os
import posixpath
import re
import shlex
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from ds_train.data.records.images import is_image
from ds_train.data.records.parsing import Member, in_utf8
from ds_train.data.sources import splits
from ds_train.data.sources.caching import file_identity
from ds_train.data.sources.encoded import mirrored_samples, read_header
from ds_train.data.sources.kind import ReadOptions, SourceKind, SourcePath, each_once
from ds_train.data.sources.reader import IndexRow, Scan, identity_of, is_unchanged, scanned
from ds_train.data.sources.remote import Url, look_up
from ds_train.errors import UserError
from ds_train.recipe.data_schema import Source

_COMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd"}
_COMPRESSED = {
    ".tar.gz": "gzip",
    ".tgz": "gzip",
    ".tar.bz2": "bzip2",
    ".tar.xz": "xz",
    ".tar.zst": "zstd",
}
_Files = list[tuple[str, Member]]
_Grouped = list[tuple[str, dict[str, Member]]]


class TarShards(SourceKind):
    description = "tar shards"
    keys = ("encoding", "allow_damaged", "split", "columns")

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        if path.is_url:
            return cls(urls=path.urls())
        shards = [shard for match in path.matches for shard in _shards_at(match)]
        return cls(each_once(shards)) if shards else None

    def takes(self, key: str, source: Source) -> bool:
        return source.columns.keys() <= {"image"} if key == "columns" else key in self.keys

    def readers(self, source: Source, options: ReadOptions) -> Iterator["TarReader"]:
        look_up(self.urls if source.limit is None else [])
        for path in self.paths or self.urls:
            yield TarReader(path, source.encoding, source.columns.get("image"))


@dataclass(frozen=True)
class TarReader:
    name: Path | Url
    encoding: str | None = None
    image: str | None = None
    """Which of each sample's images to keep, such as `jpg`, `output` or `output.png`."""

    def identity(self) -> str:
        return f"{file_identity(self.name)}\n{self.image}"

    def scan(self) -> Scan:
        try:
            with self.name.open("rb") as stream:
                files, cut = _files_in(self.name, stream)
                header = read_header(self.name, stream)
                mirrored = mirrored_samples(self.name, files, stream) if header else []
        except OSError as error:
            raise UserError(f"{self.name} cannot be read: {error.strerror}.") from None
        damage = f"is not a complete tar file ({cut})" if cut else ""
        if header:
            rows = [IndexRow(o.key, members, o.identity, o.problem) for o, members in mirrored]
            mirrors = f"{header.digest}/{len(rows)}" if cut else header.digest
            return Scan(rows, mirrors, damage, cache=header)

        samples = _group_by_sample(files)[: -1 if cut else None]  # the last may have lost a file
        digest = hashlib.sha256()
        for key, members in samples:
            for field, member in members.items():
                digest.update(os.fsencode(f"{key}.{field}\n{member.num_bytes}\n"))
        rows, note = _with_repeats_resolved(samples)
        rows = [_with_image(row, self.image) for row in rows] if self.image else rows
        return Scan(rows, digest.hexdigest(), damage or ("" if rows else "holds no samples"), note)

    def read(self, row: int, members: Mapping[str, Member]) -> dict[str, bytes]:
        spans = [(member.offset, member.num_bytes) for member in members.values()]
        shard = self.name
        contents = shard.read(spans) if isinstance(shard, Url) else _read_spans(shard, spans)
        files = dict(zip(members, contents, strict=True))
        if not all(is_unchanged(field, files[field], members[field]) for field in files):
            raise UserError(f"{shard} has changed during the run. Restore it.")
        return in_utf8(files, self.encoding) if self.encoding else files


def _read_spans(shard: Path, spans: Sequence[tuple[int, int]]) -> list[bytes]:
    try:
        with shard.open("rb", buffering=0) as file:
            return [os.pread(file.fileno(), length, offset) for offset, length in spans]
    except OSError as error:
        raise UserError(f"{shard} can no longer be read: {error.strerror}.") from None


def _files_in(shard: Path | Url, stream: IO[bytes]) -> tuple[_Files, str]:
    """Its samples' files, and what ended them early. One pass, as the shard may be far away."""
    head = stream.read(tarfile.BLOCKSIZE)
    for signature, tool in _COMPRESSORS.items():
        if head.startswith(signature) and b"ustar" not in head:
            raise _refuse_compressed(shard, tool)
    entries: list[tuple[tarfile.TarInfo, Member | None]] = []
    cut, end = "", stream.seek(0, os.SEEK_END)
    stream.seek(0)
    try:
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            for entry in tar:
                if entry.offset_data + entry.size > end:
                    raise tarfile.ReadError("unexpected end of data")
                file = tar.extractfile(entry) if entry.isreg() else None
                member = scanned(entry.name, file, entry.size, entry.offset_data) if file else None
                entries.append((entry, member))
            # tarfile stops without complaint at a damaged header, or at a cut between members.
            stream.seek(tar.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end marker")
    except tarfile.TarError as error:
        cut = str(error)
    regular = {posixpath.normpath(entry.name): member for entry, member in entries if member}
    files = []
    for entry, member in entries:
        if _is_sample_file(entry):
            found = member or _linked(entry, regular, stream)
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
    target = posixpath.normpath(posixpath.join(folder, link.linkname))
    member = regular.get(target)
    if member and posixpath.splitext(target)[1] != posixpath.splitext(link.name)[1]:
        stream.seek(member.offset)
        content = io.BytesIO(stream.read(member.num_bytes))
        return scanned(link.name, content, member.num_bytes, member.offset)
    return member


def _group_by_sample(files: _Files) -> _Grouped:
    """As in WebDataset, a key ends at the first dot of a file's name, wherever the file lies.

    But `photo.1.jpg` with its own `photo.1.txt` is a sample, not a part of `photo`.
    """
    kinds = defaultdict(set)
    for name, _ in files:
        kinds[name.rpartition(".")[0]].add(is_image(name))
    samples: _Grouped = []
    latest: dict[str, dict[str, Member]] = {}
    for name, member in files:
        key = name.rpartition(".")[0]
        if len(kinds[key]) < 2:
            key = name[: name.index(".", name.rfind("/") + 1)]
        field = name[len(key) + 1 :].lower()
        if key not in latest or field in latest[key]:
            latest[key] = {}
            samples.append((key, latest[key]))
        latest[key][field] = member
    return samples


def _with_repeats_resolved(samples: _Grouped) -> tuple[list[IndexRow], str]:
    """`tar -r` appends a file that replaces an earlier one, but joined shards reuse their keys."""
    rows: list[IndexRow] = []
    latest: dict[str, dict[str, Member]] = {}
    reused = []
    for key, members in samples:
        row = IndexRow(key, members, identity_of(os.fsencode(key)), split=splits.of_sample(key))
        if key in latest and _is_update(latest[key], members):
            latest[key].update(members)
            problem = f"its repeated .{next(iter(members))} file replaces the earlier one"
            row = row._replace(problem=problem, is_filtered=True)
        else:
            if key in latest:
                reused.append(key)
            latest[key] = members
        rows.append(row)
    if not reused:
        return rows, ""
    return (
        rows,
        f"repeats {len(reused):,} key(s), such as {reused[0]}. Each is a sample of its own.",
    )


def _is_update(earlier: dict[str, Member], later: dict[str, Member]) -> bool:
    """It has only some of the sample's kinds of file, or else the very same images."""
    images = [
        {each.checksum for field, each in members.items() if is_image(field)}
        for members in (earlier, later)
    ]
    if images[0] and images[1] and not all(map(is_image, later)):
        return images[0] == images[1]
    return later.keys() < earlier.keys()


def _with_image(row: IndexRow, name: str) -> IndexRow:
    images = [field for field in row.members if is_image(field)]
    chosen = [field for field in images if name.lower() in (field, field.rpartition(".")[0])]
    if len(chosen) != 1:
        problem = f"columns.image ({name}) names {len(chosen)} of its images ({', '.join(images)})"
        return row._replace(problem=row.problem or problem)
    others = {field: member for field, member in row.members.items() if field not in images}
    return row._replace(members={chosen[0].rpartition(".")[2]: row.members[chosen[0]]} | others)


def _shards_at(path: Path) -> list[Path]:
    files = [path]
    if path.is_dir():
        # glob leaves out hidden files, such as macOS's ._ twins, and follows linked folders.
        names = glob.glob("**/*.[tT]*", root_dir=path, recursive=True)  # noqa: PTH207
        files = [path / name for name in sorted(names)]
    for file in files:
        for ending, tool in _COMPRESSED.items():
            if file.name.lower().endswith(ending):
                raise _refuse_compressed(file, tool)
    return [file for file in files if file.suffix.lower() == ".tar"]


def _refuse_compressed(shard: object, tool: str) -> UserError:
    name, problem = str(shard), "is compressed, so its samples cannot be read out of order"
    if "://" in name:
        return UserError(f"{name} {problem}. Download it, and repack it with {tool} -d.")
    plain = re.sub(r"(\.tar\.\w+|\.tgz)$", ".tar", name, flags=re.IGNORECASE)
    plain = name.removesuffix(".tar") + "-plain.tar" if plain == name else plain
    if Path(plain).exists():
        return UserError(
            f"{name} {problem}. If {plain} is its repacked copy, move it out of the source."
        )
    packed, plain, kept = map(shlex.quote, (name, plain, f"{name}.bak"))
    return UserError(  # neither command replaces a file
        f"{name} {problem}. To repack it, run: "
        f"(set -C; {tool} -dc {packed} > {plain}) && mv -n {packed} {kept}"
    )
