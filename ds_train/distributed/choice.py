"""The settings that change a run's speed and memory alone, once none of them is `auto`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ds_train.distributed import devices
from ds_train.family import Family
from ds_train.nn.attention.packed import Kernels
from ds_train.nn.execution.recompute import Forward, recomputing
from ds_train.recipe.train_schema import Precision, TrainSection

ALL_BLOCKS = 10**9


class Recompute(NamedTuple):
    """How many blocks run again in the backward pass, counted from the first.

    The first ones gain the most, as their activations are held for the longest.
    """

    full: int = 0
    selective: int = 0
    """These follow the `full` ones."""

    @classmethod
    def stated(cls, train: TrainSection) -> "Recompute":
        """Under `auto`, what needs the least memory."""
        if train.activation_checkpointing == "selective":
            return cls(selective=ALL_BLOCKS)
        return cls(full=ALL_BLOCKS if train.activation_checkpointing else 0)

    def wrapped(self, forward: Forward, block: int) -> Forward:
        return recomputing(forward, block >= self.full) if block < sum(self) else forward


@dataclass(frozen=True)
class Choice:
    micro_batch_tokens: int
    recompute: Recompute = Recompute()  # noqa: RUF009 (a named tuple cannot change)
    compile: bool = False
    deepspeed: str = ""
    """The bundled ZeRO config that `deepspeed: auto` stands for."""
    keeps_gathered: bool = False
    """Whether ZeRO-3 keeps all weights gathered from a step's first micro-batch to its last."""
    caches_encoders: bool = False
    experts: int = 1
    """The ranks that share a layer's routed experts."""

    @property
    def compiles_whole_blocks(self) -> bool:
        """An exchange between experts breaks a block's graph, so recomputing stays outside."""
        return self.compile and self.experts == 1

    def may_be_selective(self, train: TrainSection) -> bool:
        """Selective recomputation cannot see into code that is compiled apart from it."""
        return self.compiles_whole_blocks or not (self.compile or train.attention == "flex")

    def kernels(self, train: TrainSection, device: torch.device, precision: Precision) -> Kernels:
        allows_flex = self.compiles_whole_blocks or not self.recompute.selective
        return Kernels.choose(train.attention, device, devices.DTYPES[precision], allows_flex)


def blocks_of(model: nn.Module, family: Family[Any]) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, family.blocks)]
