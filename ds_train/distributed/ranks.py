"""This process among the ranks of a run."""

import ipaddress
import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from ds_train.distributed.launch import has_chosen_threads
from ds_train.errors import UserError
from ds_train.processes import usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    per_host: int
    device: torch.device

    @classmethod
    def from_environment(cls) -> "Ranks":
        local_rank = int(os.environ["LOCAL_RANK"])
        per_host = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1"))
        device = torch.device("cpu")
        if torch.cuda.is_available():
            if per_host > (num_gpus := torch.cuda.device_count()):
                raise UserError(
                    f"{per_host} ranks were started on a host with {num_gpus} GPU(s). "
                    "Lower --nproc, or the hostfile's slots."
                )
            device = torch.device("cuda", local_rank)
            torch.cuda.set_device(device)
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), per_host, device)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """This rank's share of the host."""
        return max(usable_cores() // self.per_host, 1)

    def connect(self, loader_workers: int) -> None:
        import deepspeed

        from ds_train.distributed import internals

        if not has_chosen_threads():
            # Threads that compete for a core wait on each other at every small operation.
            torch.set_num_threads(max(self.cores - loader_workers, self.cores // 2, 1))
        internals.prepare(self.device)
        if interface := _interface_toward(os.environ["MASTER_ADDR"]):
            # Or gloo goes by the host's name, which often leads to its loopback, and hangs.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # A rank may read weights for long. It is the watchdog that tells slow from stuck.
        timeout = timedelta(days=1)
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False, timeout=timeout)
        internals.give_new_groups(timeout)

    def disconnect(self) -> None:
        dist.barrier()
        dist.destroy_process_group()

    def barrier(self) -> None:
        dist.barrier()

    def sum(self, values: Tensor) -> Tensor:
        values = values.to(self.device, copy=True)
        dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values


def _interface_toward(host: str) -> str | None:
    """None if that is this host's loopback, which other hosts could not reach."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # sends nothing, and only chooses the route
        own = probe.getsockname()[0]
    found = (n for n, each in psutil.net_if_addrs().items() if any(a.address == own for a in each))
    return None if ipaddress.ip_address(own).is_loopback else next(found, None)
