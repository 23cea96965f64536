"""Writes samples as WebDataset shards."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

import webdataset

MAX_SHARD_BYTES = 1_000_000_000


def write_shards(
    samples: Iterable[tuple[str, Mapping[str, bytes]]], folder: Path, shard_samples: int
) -> None:
    """Each sample is a key without dots, and its files by extension."""
    remaining = iter(samples)
    for number in itertools.count():
        if (first := next(remaining, None)) is None:
            break
        with (
            (folder / f"{number:06d}.part").open("wb") as file,
            webdataset.TarWriter(
                file, encoder=False, compress=False, mtime=0, format="PAX_FORMAT"
            ) as shard,
        ):
            num_bytes = 0
            for key, files in itertools.islice(itertools.chain([first], remaining), shard_samples):
                num_bytes += shard.write({"__key__": key, **files})
                if num_bytes >= MAX_SHARD_BYTES:
                    break
    for part in folder.glob("*.part"):  # only now, so that no run trains on some of them
        part.rename(part.with_suffix(".tar"))
