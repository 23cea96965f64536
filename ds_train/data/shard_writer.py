"""Writes samples as WebDataset shards."""

import itertools
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import webdataset

from ds_train.errors import UserError

MAX_SHARD_BYTES = 1_000_000_000


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `path` when whole, so no run trains on half of it."""
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} is not an empty folder. Choose another, or empty it.")
    if path == Path.cwd():
        raise UserError(f"{path} is the working folder. Name a new folder inside it.")
    scratch = path.with_name(f".{path.name}-{uuid.uuid4().hex}")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        scratch.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_shards(
    samples: Iterable[tuple[str, Mapping[str, bytes]]], folder: Path, shard_samples: int
) -> None:
    """Each sample is a key without dots, and its files by extension."""
    remaining = iter(samples)
    for number in itertools.count():
        if (first := next(remaining, None)) is None:
            return
        with (
            (folder / f"{number:06d}.tar").open("wb") as file,
            webdataset.TarWriter(
                file, encoder=False, compress=False, mtime=0, format="PAX_FORMAT"
            ) as shard,
        ):
            num_bytes = 0
            for key, files in itertools.islice(itertools.chain([first], remaining), shard_samples):
                num_bytes += shard.write({"__key__": key, **files})
                if num_bytes >= MAX_SHARD_BYTES:
                    break
