"""A layer's routed experts, whose weights are stacked. They may be quantized, or split by rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_train.nn.grouped import grouped_linear
from ds_train.nn.quantization import QuantizedWeight
from ds_train.nn.rows import Permutation

STACKED = ("gate_up_proj", "down_proj")


class Splits(NamedTuple):
    sent: list[int]
    received: list[int]
    """Rows, by rank of the group."""
    by_sender: Tensor  # [ranks, own experts]


class Exchange(ABC):
    """Takes rows to the ranks that hold their experts, and brings the results back."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    @abstractmethod
    def splits(self, counts: Tensor, num_rows: int) -> Splits:
        """From this rank's rows for each of the layer's experts."""

    @abstractmethod
    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor: ...

    @torch.compiler.disable  # the sizes are read from the device, and are new at every call
    def around(
        self, compute: Callable[[Tensor, Tensor], Tensor], rows: Tensor, counts: Tensor
    ) -> Tensor:
        sent, received, by_sender = self.splits(counts, len(rows))
        rows = self.all_to_all(rows, sent, received)
        # They arrive sorted by sender, and then by expert.
        experts = torch.arange(by_sender.shape[1], device=rows.device).repeat(self.size)
        experts = experts.repeat_interleave(by_sender.flatten(), output_size=len(rows))
        by_expert = Permutation.sorting(experts)
        rows = by_expert.apply(rows)
        rows = by_expert.undo(compute(rows, by_sender.sum(0)))
        return self.all_to_all(rows, received, sent)


class RoutedExperts(nn.Module):
    """Takes the place of transformers' module, under the same names."""

    gate_up_proj: nn.Parameter | QuantizedWeight  # [experts, 2 * hidden, width]
    down_proj: nn.Parameter | QuantizedWeight  # [experts, width, hidden]

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.num_experts, self.act_fn = stock.num_experts, stock.act_fn
        self.gate_up_proj, self.down_proj = stock.gate_up_proj, stock.down_proj
        self.exchange: Exchange | None = None
        self.load: Tensor | None = None
        """[experts]. If it is set, each backward pass adds the experts' rows to its gradient."""

    def keep_own_share(self, exchange: Exchange) -> None:
        """While the weights are shapes alone. Each rank of the group holds a run of the experts."""
        self.exchange = exchange
        for name in STACKED:
            whole = getattr(self, name)
            share = whole.new_empty(self.num_experts // exchange.size, *whole.shape[1:])
            setattr(self, name, nn.Parameter(share, whole.requires_grad))

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """[tokens, width], and two of [tokens, experts for each token]."""
        by_expert = Permutation.sorting(chosen.flatten())
        # Unlike `bincount`, this reads nothing back from the device.
        numbers = torch.arange(self.num_experts + 1, device=hidden.device)
        counts = torch.searchsorted(chosen.flatten()[by_expert.order], numbers).diff()
        # A lone row is the one that stands in for an empty pack.
        if self.load is not None and shares.requires_grad and len(hidden) > 1:
            shares = _Counted.apply(shares, self.load, counts)
        rows = by_expert.apply(hidden[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1))
        if self.exchange:
            rows = self.exchange.around(self._compute, rows, counts)
        else:
            rows = self._compute(rows, counts)
        rows = by_expert.undo(rows).unflatten(0, chosen.shape)
        return (rows * shares[:, :, None]).sum(1).to(hidden.dtype)

    def _compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        gate, up = _project(rows, self.gate_up_proj, ends).chunk(2, dim=1)
        return _project(self.act_fn(gate) * up, self.down_proj, ends)


def routed_experts(model: nn.Module) -> dict[str, RoutedExperts]:
    return {name: each for name, each in model.named_modules() if isinstance(each, RoutedExperts)}


def _project(rows: Tensor, weight: Tensor | QuantizedWeight, ends: Tensor) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return weight(rows, ends)
    return grouped_linear(rows, weight, ends)


class _Counted(torch.autograd.Function):
    """A forward pass may be recomputed, or be for validation. Each row of training passes backward
    exactly once, and a gradient needs no side effect inside a compiled block."""

    @staticmethod
    def forward(ctx: Any, shares: Tensor, _load: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return shares.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], ctx.saved_tensors[0].float(), None
