"""Builds a family's model inside a DeepSpeed engine. Its weights are filled in afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch._dynamo  # libraries import it late, which fails while zero.Init patches Tensor
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from ds_train.distributed import internals
from ds_train.distributed.choice import Choice, blocks_of
from ds_train.distributed.internals import Engine
from ds_train.distributed.trainable import build_trainable
from ds_train.family import Family
from ds_train.nn.execution.compiling import Compiler
from ds_train.nn.execution.recompute import Forward, offloading


def build_engine(family: Family[Any], config: dict[str, Any], choice: Choice) -> Engine:
    """The optimizer has one group per trained part, with its name under `part`."""
    recipe = family.recipe
    is_stage_3 = config["zero_optimization"]["stage"] == 3
    torch.manual_seed(recipe.run.seed)  # buffers are not broadcast, so ranks must build alike
    with deepspeed.zero.Init(config_dict_or_path=config) if is_stage_3 else _on_device(config):
        model, trained = build_trainable(family, recipe.lora)
    adapt_blocks(model, family, choice, is_stage_3, Compiler())

    optimizer = torch.optim.AdamW(
        [{"params": parameters, "part": part} for part, parameters in trained.items()],
        betas=recipe.optimizer.betas,
        eps=recipe.optimizer.eps,
        weight_decay=recipe.optimizer.weight_decay,
        fused=True,
    )
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if is_stage_3:
        internals.remember_walks(model)
        internals.gather_lasting_weights_together(engine)
    else:
        internals.sum_gradients_in_few_kernels(engine)
    return engine


@contextmanager
def _on_device(config: dict[str, Any]) -> Iterator[None]:
    """Rounds each parameter as it is made, so that the model is never whole in fp32."""
    dtype = torch.float16 if config["fp16"]["enabled"] else torch.float32
    dtype = torch.bfloat16 if config["bf16"]["enabled"] else dtype

    def round_off(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)

    with (
        torch.device(get_accelerator().current_device_name()),
        nn.modules.module.register_module_parameter_registration_hook(round_off),
    ):
        yield


def adapt_blocks(
    model: nn.Module, family: Family[Any], choice: Choice, is_stage_3: bool, compiler: Compiler
) -> None:
    """Fits the repeated blocks to ZeRO-3, and to the run's choices of memory and speed."""
    for number, block in enumerate(blocks_of(model, family)):
        if is_stage_3:
            _make_leaf(block)
        plain = block.forward
        training = choice.recompute.wrapped(plain, number)
        if choice.compile:
            training = compiler.compile(training)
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
