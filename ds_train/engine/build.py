"""Builds a family's model inside a DeepSpeed engine. Its weights are filled in afterwards."""

from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch._dynamo  # libraries import it late, which fails while zero.Init patches Tensor
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ds_train.engine.internals import Engine
from ds_train.engine.trainable import build_trainable
from ds_train.family import Family


def build_engine(family: Family[Any], config: dict[str, Any]) -> Engine:
    """The optimizer has one group per trained part, with its name under `part`."""
    recipe = family.recipe
    is_stage_3 = config["zero_optimization"]["stage"] == 3
    torch.manual_seed(recipe.run.seed)  # buffers are not broadcast, so ranks must build alike
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=is_stage_3):
        model, trained = build_trainable(family)
    for module in model.modules():
        if isinstance(module, family.blocks):
            _adapt_block(module, is_stage_3, recipe.train.activation_checkpointing)

    optimizer = torch.optim.AdamW(
        [{"params": parameters, "part": part} for part, parameters in trained.items()],
        betas=recipe.optimizer.betas,
        eps=recipe.optimizer.eps,
        weight_decay=recipe.optimizer.weight_decay,
        fused=True,
    )
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine


def _adapt_block(block: nn.Module, is_stage_3: bool, recompute: bool) -> None:
    if is_stage_3:
        # One gather per block instead of one per layer; and inside it, ranks may differ freely.
        deepspeed.utils.set_z3_leaf_module(block, True)
        if any(parameter.requires_grad for parameter in block.parameters()):
            block.register_forward_pre_hook(_require_input_gradient)
    if recompute:
        block.forward = _recomputing(block.forward)


def _require_input_gradient(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """DeepSpeed reduces a block's gradients once its input has one, even after frozen layers."""
    hidden, *others = arguments
    if torch.is_grad_enabled() and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()
    return (hidden, *others)


def _recomputing(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # The reentrant form silently loses gradients when a block's input needs none.
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)
