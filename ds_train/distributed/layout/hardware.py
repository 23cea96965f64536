"""The devices that a run is planned for, and their host."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from ds_train.distributed import devices
from ds_train.recipe.train_schema import Precision

GIB = 2**30
USABLE = 0.9  # the rest goes to CUDA itself, and to gaps between allocations
_ASSUMED_GIB, _ASSUMED_PER_HOST, _ASSUMED_NAME = 80, 8, "H100"
# CPU ranks share the host with their workers and libraries, and malloc leaves wide gaps.
_SHARE_OF_THE_HOST = 0.5
_CUDA_CONTEXT = GIB  # which `USABLE` allows for, and which is no longer free once one can ask


class Links(NamedTuple):
    """In GB/s, for each GPU and direction. The defaults are those of a host of eight H100s."""

    gpu: float = 450
    network: float = 50
    pcie: float = 64


@dataclass(frozen=True)
class Hardware:
    count: int
    per_host: int
    gib: float
    """Of each device."""
    precision: Precision
    """What `train.precision: auto` means on them."""
    name: str
    links: Links = Links()  # noqa: RUF009 (it is a tuple)
    host_gib: float | None = None
    """With None, a host has this machine's memory."""
    slots: int = _ASSUMED_PER_HOST
    """The most GPUs that a host has."""

    @classmethod
    def described(cls, count: int | None, gib: float | None, **others: Any) -> "Hardware":
        """GPUs like this machine's, or like an H100."""
        own = cls(1, 1, _ASSUMED_GIB, "bf16", _ASSUMED_NAME)
        if torch.cuda.is_available():  # as they are when idle, which they need not be now
            device = torch.device("cuda", 0)
            memory = torch.cuda.get_device_properties(device).total_memory
            precision, name = devices.default_precision(device), devices.device_name(device)
            own = cls(torch.cuda.device_count(), 1, memory / GIB, precision, name)
        return replace(own, gib=gib or own.gib, **others).times(count or own.count)

    @classmethod
    def found(cls, device: torch.device, count: int, per_host: int) -> "Hardware":
        """What other programs hold of a GPU is left out."""
        memory: float
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            memory = min(free + torch.cuda.memory_reserved(device) + _CUDA_CONTEXT, total)
        else:
            memory = _SHARE_OF_THE_HOST * host_memory() / per_host
        precision, name = devices.default_precision(device), devices.device_name(device)
        return cls(count, per_host, memory / GIB, precision, name)

    def times(self, count: int) -> "Hardware":
        per_host = count if count <= self.slots else math.gcd(count, self.slots)
        return replace(self, count=count, per_host=per_host)

    @property
    def hosts(self) -> int:
        return math.ceil(self.count / self.per_host)

    @property
    def host_room(self) -> float:
        return self.host_gib * GIB if self.host_gib else host_memory()

    @property
    def is_cpu(self) -> bool:
        return self.name == devices.CPU

    @property
    def room(self) -> float:
        return USABLE * self.gib * GIB


def host_memory() -> int:
    """In bytes, within a container's limit."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # without a limit, the file says "max"
        return min(int(Path("/sys/fs/cgroup/memory.max").read_text()), total)
    return total


def has_host_memory_for(num_bytes: int, ranks: int) -> bool:
    """Whether each of a host's ranks can take so much more, and leave a fifth of what is free."""
    unused = host_memory() - ranks * psutil.Process().memory_info().rss
    return ranks * num_bytes < 0.8 * min(unused, psutil.virtual_memory().available)


def in_bytes(count: float) -> str:
    if count >= 2**40:
        return f"{count / 2**40:,.1f} TiB"
    if count >= GIB:
        return f"{count / GIB:,.1f} GiB"
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"
