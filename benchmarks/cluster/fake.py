"""Makes this process rank 0 of many. Its collectives return at once, and move nothing."""

import os
import sys
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed._tools.fake_collectives  # their forms for the meta device
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import linear, partitioned_param_coordinator, stage3
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from ds_train.distributed import internals
from ds_train.distributed.experts import ExpertGroup
from ds_train.distributed.layout.meta_model import BusiestExchange
from ds_train.distributed.ranks import Ranks
from ds_train.nn.experts import Splits


def join(count: int, per_host: int, device: torch.device) -> Ranks:
    """Once in a process. On the meta device, the engine then holds shapes alone."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(count), LOCAL_SIZE=str(per_host))
    internals.prepare(torch.device("cpu"))
    torch.distributed.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    deepspeed.init_distributed(dist_backend="gloo", auto_mpi_discovery=False, verbose=False)
    # What follows would read values that only the other ranks could supply.
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda *_, **__: None
    ExpertGroup.splits = _busiest_splits
    if device.type == "meta":
        accelerator = get_accelerator()
        accelerator.device_name = lambda *_: "meta"
        accelerator.current_device_name = accelerator.current_device = lambda: "meta"
        accelerator.on_accelerator = lambda tensor: tensor.is_meta
        accelerator.available_memory = lambda *_: sys.maxsize
        linear.get_accelerator = lambda: SimpleNamespace(device_name=lambda: "cpu")  # for autocast
        stage3.defragment = _in_one_buffer
    return Ranks(0, count, per_host, device)


def _in_one_buffer(tensors: list[Tensor]) -> Tensor:
    """DeepSpeed would copy them through the host's memory."""
    buffer = torch.cat(tensors)
    for tensor, place in zip(tensors, buffer.split([len(each) for each in tensors]), strict=True):
        tensor.data = place
    return buffer


def _busiest_splits(group: Any, counts: Tensor, num_rows: int) -> Splits:
    """Routing is even, but this rank receives as many rows as `check` leaves room for."""
    sent, received, by_sender = BusiestExchange(0, group.size).splits(counts, num_rows)
    if not counts.is_meta:
        by_sender = torch.zeros_like(by_sender)
        by_sender[:, 0] = torch.tensor(received)
    return Splits(sent, received, by_sender)
