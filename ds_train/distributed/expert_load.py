"""Counts each routed expert's rows over all ranks, and moves the routers' biases to balance them.

The update is DeepSeek-V3's, which needs no auxiliary loss (Wang et al., 2024).
"""

import torch
from torch import Tensor, nn

from ds_train.distributed.ranks import Ranks
from ds_train.nn.experts import routed_experts


class ExpertLoad:
    def __init__(self, model: nn.Module, ranks: Ranks, bias_lr: float) -> None:
        self._ranks, self._bias_lr = ranks, bias_lr
        self._loads: dict[int, Tensor] = {}  # by layer
        self._biases: list[Tensor] = []
        for name, layer in routed_experts(model).items():
            number = next(int(part) for part in name.split(".") if part.isdigit())
            layer.load = torch.zeros(layer.num_experts, device=ranks.device, requires_grad=True)
            self._loads[number] = layer.load
            router = model.get_submodule(name.replace(".experts", ".gate"))
            self._biases.append(router.get_buffer("e_score_correction_bias"))
        self._of_step = self._unlogged = torch.zeros(())  # [layers, experts]

    def after_backward(self) -> None:
        """Once a step. Collective, so it comes before the update, which must not hang halfway."""
        if not self._loads:
            return
        counts = [
            each.detach() if each.grad is None else each.grad for each in self._loads.values()
        ]
        own = torch.stack(counts).double()
        for load in self._loads.values():
            load.grad = None
        self._unlogged = self._unlogged + own
        if self._bias_lr:
            self._of_step = self._ranks.sum(own)

    def balance(self) -> None:
        """After an update that was applied."""
        if self._loads and self._bias_lr:
            shortfall = self._of_step.mean(dim=1, keepdim=True) - self._of_step
            torch._foreach_add_(
                self._biases, shortfall.sign().float().unbind(), alpha=self._bias_lr
            )

    def collect(self) -> dict[str, float]:
        """Over the steps since the last call. Collective."""
        own, self._unlogged = self._unlogged, torch.zeros(())
        line: dict[str, float] = {}
        if not own.ndim:
            return line
        for layer, counts in zip(self._loads, self._ranks.sum(own).cpu(), strict=True):
            if counts.any():  # no backward pass reaches a layer below all that is trained
                line[f"expert_load/busiest/{layer:02d}"] = float(counts.max() / counts.mean())
                line[f"expert_load/unused/{layer:02d}"] = float((counts == 0).double().mean())
        return line
