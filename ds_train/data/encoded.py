"""The shards of `ds-train cache`, whose samples carry what the frozen encoders made of them.

Each one mirrors a shard of its source, sample by sample, so a run has the same order, draws and
held-out samples on either.
"""

import json
import tarfile
from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Protocol

from ds_train.checkpoint.migrate import is_same_setting
from ds_train.data.samples import Member, Sample
from ds_train.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

CACHE_VERSION = 1
HEADER = "__cache__/header.json"  # the first member, which WebDataset readers pass over
TENSORS = "encoded.safetensors"
ORIGIN = "origin.json"  # each sample's last member


class Cacher(Protocol):
    """What a family does for `ds-train cache`."""

    @property
    def keeps_pictures(self) -> bool:
        """Whether training still needs their files."""

    def settings(self) -> dict[str, str]:
        """By recipe key, all that the outputs depend on."""

    def inputs(self, sample: Sample) -> Any:
        """In a loader process: all that any visit would give the encoders."""

    def outputs(self, inputs: Sequence[Any]) -> "Sequence[Mapping[str, Tensor]]":
        """On the device: each sample's tensors, by name."""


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
    """By field, of its upright pictures. It may name files that were left out."""


def stored_tensors(sample: Sample) -> "dict[str, Tensor]":
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        return load(sample.files[TENSORS]) if TENSORS in sample.files else {}
    except SafetensorError:
        raise _damaged(sample.visit.shard) from None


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
        raise _damaged(shard) from None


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
            raise _damaged(shard) from None
        images = {
            field: members.get(field, Member(0, 0, 0, 0))._replace(width=width, height=height)
            for field, (width, height) in origin.sizes.items()
        }
        samples.append((origin, members | images))
        members = {}
    return samples


def _damaged(shard: object) -> UserError:
    return UserError(f"{shard} is damaged. Delete it, and run 'ds-train cache' again.")


def changed_settings(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [key for key in {**then, **now} if not is_same_setting(then.get(key), now.get(key))]


def check_headers(path: str, headers: Sequence[Header], cacher: Cacher | None) -> None:
    if len({header.role for header in headers}) > 1:
        raise UserError(
            f"data.sources: {path} holds a cache's training and validation samples. Name one of "
            "its folders, or train with its recipe.yaml."
        )
    now = cacher.settings() if cacher else {}
    for header in headers:
        then = header.settings
        if not (changed := changed_settings(then, now)):
            continue
        lines = "".join(
            f"  {k}: {then.get(k, 'unset')} -> {now.get(k, 'unset')}\n" for k in changed
        )
        raise UserError(
            f"data.sources: {path} is a cache that was made with other settings:\n{lines}"
            "Restore those, or run 'ds-train cache' again on the original data."
        )
