"""Adds each micro-batch's 16-bit gradients to their fp32 sums, in few kernels."""

from collections.abc import Mapping

import torch
from torch import Tensor

_LARGE = 2**20  # elements. Adding fewer takes less time than launching the kernel that does so


class GradientSums:
    """A large gradient is added as soon as it is made, and so is freed. Small ones, as those of
    adapters are, wait for the end of the backward pass."""

    def __init__(self, sums: Mapping[Tensor, Tensor]) -> None:
        """By parameter, its flat sum."""
        self._sums = sums
        self._small = [parameter for parameter in sums if parameter.numel() < _LARGE]
        for parameter in sums.keys() - self._small:
            parameter.register_post_accumulate_grad_hook(self._add)

    def _add(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self._sums[parameter].add_(parameter.grad.flatten())
        parameter.grad = None

    def add_the_rest(self) -> None:
        """After each backward pass."""
        gradients = {each: each.grad.flatten() for each in self._small if each.grad is not None}
        if not gradients:
            return
        # `_foreach_add_` launches a kernel for each tensor unless all are of one type.
        flat = torch.cat(list(gradients.values())).float()
        widened = flat.split([parameter.numel() for parameter in gradients])
        torch._foreach_add_([self._sums[parameter] for parameter in gradients], widened)
        for parameter in gradients:
            parameter.grad = None
