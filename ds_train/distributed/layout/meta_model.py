"""The model and its encoders as shapes alone, on the meta device."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_train.checkpoint.weights import stored_parameters
from ds_train.distributed.deferred import build_shapes
from ds_train.distributed.trainable import part_of
from ds_train.errors import UserError
from ds_train.family import EncoderUse, Family
from ds_train.nn.experts import Exchange, Splits
from ds_train.nn.inventory import Inventory
from ds_train.nn.reference import Reference
from ds_train.recipe.option_schema import LoraSection

META = torch.device("meta")
BUSIEST = 2
"""The rows that a rank must have room for under expert parallelism, over its even share. With the
published router on eight ranks, none can get more."""


class Weight(NamedTuple):
    """A parameter of one rank's model, before ZeRO partitions it."""

    numel: int
    itemsize: int
    part: str
    is_trained: bool
    unit: str
    """What ZeRO-3 gathers it with: its block, or else its layer."""
    expert_group: int = 1
    """Above 1, it is a rank's own experts, of which only one rank in so many has a part."""

    @property
    def num_bytes(self) -> int:
        return self.numel * self.itemsize

    def holders(self, ranks: int) -> int:
        """How many of so many ranks ZeRO partitions it over."""
        return max(ranks // self.expert_group, 1)

    def partition(self, ranks: int) -> int:
        return math.ceil(self.numel / self.holders(ranks))


class BusiestExchange(Exchange):
    """Shapes alone, for the rank of a group that receives the most rows."""

    own_bytes = 0
    """Of this rank's own rows, out and back, in all passes so far."""

    def splits(self, counts: Tensor, num_rows: int) -> Splits:
        shares = [(num_rows + rank) // self.size for rank in range(self.size)]
        return Splits(shares, [BUSIEST * each for each in shares], counts.view(self.size, -1))

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return _Resized.apply(rows, sum(received), self)


class _Resized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, count: int, exchange: BusiestExchange) -> Tensor:
        ctx.count, ctx.exchange = len(rows), exchange
        exchange.own_bytes += min(count, len(rows)) * rows.shape[1] * rows.itemsize
        return rows.new_empty(count, rows.shape[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Resized.apply(gradients[0], ctx.count, ctx.exchange), None, None


@dataclass(frozen=True)
class MetaModel:
    model: nn.Module
    weights: list[Weight]
    inventory: Inventory
    parts: dict[str, str]
    """Of the inventory's parameters."""
    dtype: torch.dtype
    exchange: BusiestExchange

    @classmethod
    def of(
        cls, family: Family[Any], lora: LoraSection | None, dtype: torch.dtype, experts: int = 1
    ) -> "MetaModel":
        exchange = BusiestExchange(0, experts)
        with META:
            model = build_shapes(family, lora, exchange if experts > 1 else None)
        units: dict[nn.Parameter, str] = {}
        for name, module in model.named_modules():  # a block comes before its layers
            for parameter in module.parameters(recurse=isinstance(module, family.blocks)):
                units.setdefault(parameter, name)
        inventory, weights = Inventory(model), []
        Reference(model, {})  # shapes are the same under any weights
        parts = {name: part_of(family, name, lora) for name in inventory.parameters}
        for name, each in stored_parameters(model).items():
            if each.is_floating_point():  # DeepSpeed leaves the buffers as they are
                each.data = each.data.to(dtype)
            whole = name if name in parts else name.rpartition(".")[0]
            placed = parts[whole], each.requires_grad, units[each], inventory.group_size(whole)
            weights.append(Weight(each.numel(), each.itemsize, *placed))
        return cls(model, weights, inventory, parts, dtype, exchange)

    @property
    def num_bytes(self) -> int:
        return sum(each.num_bytes for each in self.weights)

    @property
    def dequantized_bytes(self) -> int:
        """Of the largest quantized weight, which lives for one matmul."""
        sizes = (math.prod(each.shape) for each in self.inventory.quantized.values())
        return max(sizes, default=0) * self.dtype.itemsize

    def count(self, is_trained: bool, part: str | None = None) -> int:
        """The whole model's parameters."""
        return sum(
            math.prod(self.inventory.shapes[name])
            for name, own in self.parts.items()
            if (name not in self.inventory.frozen) == is_trained and part in (None, own)
        )


class MetaFamily:
    """Turns a family's frozen encoders into shapes, after which it can no longer train."""

    def __init__(self, family: Family[Any], use: EncoderUse, dtype: torch.dtype) -> None:
        self.family = family
        self.encoders: dict[str, int] = {}
        """The parameters of each."""
        self.refusal: UserError | None = None
        """With which training would fail to load them."""
        self.gap = ""
        try:
            for name, encoder in family.sketch_encoders_for(use, dtype).items():
                self.encoders[name] = sum(each.numel() for each in encoder.parameters())
        except UserError as error:
            self.refusal, self.gap = error, "an encoder could not be opened."
        if family.implements("load_encoders") and not family.implements("sketch_encoders"):
            self.gap = "the family has no sketch_encoders."
