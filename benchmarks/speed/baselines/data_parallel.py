"""The bare loop under PyTorch's own data parallelism, with gradient accumulation:
torchrun --module benchmarks.speed.baselines.data_parallel fsdp2|fsdp2-no-sync|ddp RECIPE FOLDER"""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from benchmarks.speed.baselines.engine import Bare
from benchmarks.speed.baselines.loop import DEVICE, Log, Updater, our_steps, set_up
from benchmarks.speed.sizes import MICRO_BATCHES
from ds_train.families import load_family
from ds_train.nn.execution.transfer import to_device


class Fsdp2(Bare):
    """As torchtitan accumulates: each micro-batch gathers the weights and reduces the gradients."""

    def __init__(self, family: Any) -> None:
        super().__init__(family)
        mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
        # The model casts its own inputs, and keeps times and RoPE's angles in fp32.
        policy = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        blocks = [each for each in self.model.modules() if isinstance(each, family.blocks)]
        for module in (*blocks, self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self.updater = Updater(self.model, self.recipe, torch.float32)  # FSDP makes the bf16 copy

    def micro_batch(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext()


class Fsdp2NoSync(Fsdp2):
    """One gather and one reduction a step, for the memory of unsharded weights and gradients."""

    def __init__(self, family: Any) -> None:
        super().__init__(family)
        self.model.set_reshard_after_forward(False)

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        self.model.set_requires_gradient_sync(is_last)
        self.model.set_reshard_after_backward(is_last)
        self.model.set_is_last_backward(is_last)
        yield


class Ddp(Bare):
    def __init__(self, family: Any) -> None:
        super().__init__(family)
        self.updater = Updater(self.model, self.recipe, self.dtype)
        self.model = DistributedDataParallel(self.model)

    def micro_batch(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last else self.model.no_sync()


KINDS = {"fsdp2": Fsdp2, "fsdp2-no-sync": Fsdp2NoSync, "ddp": Ddp}


def main() -> None:
    kind, recipe_file, folder = sys.argv[1:]
    if DEVICE.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    rank, num_ranks = dist.get_rank(), dist.get_world_size()
    baseline = KINDS[kind](load_family(set_up(recipe_file)))
    log = Log(folder) if rank == 0 else None
    for step in our_steps(baseline.family, rank, num_ranks):
        # All are of one size, so the mean of their means is the step's.
        (tokens,) = {tuple(each.tokens) for each in step.micro_batches}
        assert len(step.micro_batches) == MICRO_BATCHES
        total = torch.zeros((), device=DEVICE)
        for number, micro_batch in enumerate(step.micro_batches, 1):
            with baseline.micro_batch(is_last=number == MICRO_BATCHES):
                (loss,) = baseline.losses(to_device(micro_batch.batch, DEVICE))
                (loss / MICRO_BATCHES).backward()
            total += loss.detach()
        norm = baseline.updater.step()
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        dist.all_reduce(total)
        if log:
            count = num_ranks * MICRO_BATCHES
            log.add_step(count * len(tokens), count * sum(tokens), total / count, norm)


if __name__ == "__main__":
    main()
