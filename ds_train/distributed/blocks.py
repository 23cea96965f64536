"""Fits a model's repeated blocks to ZeRO-3, and to the run's choices of memory and speed."""

from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from ds_train.distributed.layout.choice import Choice, blocks_of
from ds_train.family import Family
from ds_train.nn.compiling import compiled
from ds_train.nn.recompute import Forward, offloading


def adapt_blocks(model: nn.Module, family: Family[Any], choice: Choice, is_stage_3: bool) -> None:
    for number, block in enumerate(blocks_of(model, family)):
        if is_stage_3:
            _make_leaf(block)
        plain = block.forward
        training = choice.recompute.wrapped(plain, number)
        if choice.compile:
            training = compiled(training)
        if family.recipe.train.activation_offload:
            training = offloading(training, block)
        if training is not plain:
            block.forward = _when_training(training, plain)


def _make_leaf(block: nn.Module) -> None:
    """One gather per block instead of one per layer; and inside it, ranks may differ freely.

    With no hook inside, it also compiles to one graph.
    """
    deepspeed.utils.set_z3_leaf_module(block, True)
    if any(parameter.requires_grad for parameter in block.parameters()):
        block.register_forward_pre_hook(_require_input_gradient)


def _require_input_gradient(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """DeepSpeed reduces a block's gradients once its input has one, even after frozen layers."""
    hidden, *others = arguments
    if torch.is_grad_enabled() and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()
    return (hidden, *others)


def _when_training(training: Forward, plain: Forward) -> Forward:
    """Validation, previews and packs of at most one row are too rare to deserve graphs."""

    def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_training = torch.is_grad_enabled() and hidden.shape[:-1].numel() > 1
        return (training if is_training else plain)(hidden, *args, **kwargs)

    return forward
