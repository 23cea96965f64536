"""The shards of `ds-train cache`, whose samples carry what the frozen encoders made of them.

Each one mirrors a shard of its source, sample by sample, so a run has the same order, noise and
validation samples on either.
"""

import json
import tarfile
from collections.abc import Sequence
from typing import IO, NamedTuple

from ds_train.data.records.parsing import Member
from ds_train.errors import UserError

CACHE_VERSION = 1
HEADER = "__cache__/header.json"  # the first member, which WebDataset readers pass over
TENSORS = "encoded.safetensors"
ORIGIN = "origin.json"  # each sample's last member


class Header(NamedTuple):
    version: int
    digest: str
    """That of the shard which it mirrors."""
    role: str
    """`training` or `validation`."""
    settings: dict[str, str]
    content: str = ""
    """That of the shard which it mirrors, where it is stated."""


class Origin(NamedTuple):
    """A sample's index entry in its source."""

    key: str
    identity: float
    problem: str
    sizes: dict[str, tuple[int, int]]
    """By field, of its upright images. It may name files that were left out."""


def read_header(shard: object, stream: IO[bytes]) -> Header | None:
    """None for any other shard."""
    stream.seek(0)
    if not stream.read(tarfile.BLOCKSIZE).startswith(HEADER.encode() + b"\0"):
        return None
    stream.seek(0)
    try:
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            first = next(iter(tar))
            stream.seek(first.offset_data)
            values = json.loads(stream.read(first.size))
        if values["version"] > CACHE_VERSION:
            raise UserError(f"{shard} has cache format {values['version']}. Upgrade ds_train.")
        return Header(**values)
    except (tarfile.TarError, ValueError, KeyError, TypeError):
        raise damaged(shard) from None


def mirrored_samples(
    shard: object, files: Sequence[tuple[str, Member]], stream: IO[bytes]
) -> list[tuple[Origin, dict[str, Member]]]:
    samples, members = [], {}
    for name, member in files:
        if (field := name.partition(".")[2]) != ORIGIN:
            members[field] = member
            continue
        stream.seek(member.offset)
        try:
            origin = Origin(**json.loads(stream.read(member.num_bytes)))
        except (ValueError, TypeError):
            raise damaged(shard) from None
        images = {
            field: members.get(field, Member(0, 0, 0, 0))._replace(width=width, height=height)
            for field, (width, height) in origin.sizes.items()
        }
        samples.append((origin, members | images))
        members = {}
    return samples


def damaged(shard: object) -> UserError:
    return UserError(f"{shard} is damaged. Delete it, and run 'ds-train cache' again.")
