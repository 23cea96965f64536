"""Writes one shard of a cache, going on from the last whole sample if it was cut off."""

import io
import json
import tarfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds_train.commands.cache.encoding import Encoder
from ds_train.data.shards import Shard
from ds_train.data.sources.encoded import HEADER, ORIGIN, Header
from ds_train.files import flush_to_disk


@dataclass(frozen=True)
class Mirror:
    shard: Shard
    header: Header
    path: Path

    @property
    def unfinished(self) -> Path:
        return self.path.with_suffix(".part")

    def written(self) -> tuple[int, int]:
        """The whole samples in the unfinished file, and the offset at which they end."""
        count = end = 0
        with (
            suppress(FileNotFoundError, tarfile.TarError),
            tarfile.open(self.unfinished, "r:") as tar,
        ):
            size = self.unfinished.stat().st_size
            for entry in tar:
                if entry.name.endswith(f".{ORIGIN}") and tar.offset <= size:
                    count, end = count + 1, tar.offset
        return count, end

    def write(self, encoder: Encoder, advance: Callable[[], None]) -> None:
        count, end = self.written()
        self.unfinished.touch()
        with self.unfinished.open("r+b") as file:
            file.truncate(end)
            file.seek(end)
            with tarfile.open(fileobj=file, mode="w") as tar:
                if not count:
                    _add(tar, HEADER, json.dumps(self.header._asdict()).encode())
                rows = range(count, self.shard.num_samples)
                for row, files in zip(rows, encoder.samples(self.shard, rows), strict=True):
                    for field, content in files.items():
                        _add(tar, f"{row:08d}.{field}", content)
                    advance()
        flush_to_disk(self.unfinished)
        self.unfinished.replace(self.path)


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    tar.addfile(entry, io.BytesIO(content))
