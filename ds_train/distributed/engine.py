"""Builds a family's model inside a DeepSpeed engine. Its weights are filled in afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch._dynamo  # libraries import it late, which fails while zero.Init patches Tensor
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from ds_train.checkpoint.weights import stored_parameters
from ds_train.distributed import internals
from ds_train.distributed.choice import Choice, blocks_of
from ds_train.distributed.deferred import allocate, build_shapes
from ds_train.distributed.experts import ExpertGroup
from ds_train.distributed.internals import Engine
from ds_train.distributed.trainable import build_trainable, part_of
from ds_train.family import Family
from ds_train.nn.execution.compiling import Compiler
from ds_train.nn.execution.recompute import Forward, offloading
from ds_train.nn.experts import routed_experts


def build_engine(family: Family[Any], config: dict[str, Any], choice: Choice) -> Engine:
    """Each of the optimizer's groups is of one trained part, whose name it has under `part`."""
    recipe = family.recipe
    is_stage_3 = config["zero_optimization"]["stage"] == 3
    torch.manual_seed(recipe.run.seed)  # buffers are not broadcast, so ranks must build alike
    model = _build_model(family, config, choice)
    adapt_blocks(model, family, choice, is_stage_3, Compiler())

    groups: dict[tuple[str, str | None], list[nn.Parameter]] = {}
    for name, parameter in stored_parameters(model).items():
        if parameter.requires_grad:
            key = part_of(family, name, recipe.lora), internals.expert_group_of(parameter)
            groups.setdefault(key, []).append(parameter)
    if not is_stage_3 and any(experts for _, experts in groups):
        internals.announce_trained_experts(model)
    optimizer = torch.optim.AdamW(
        [
            {"params": parameters, "part": part, "name": experts, "moe": bool(experts)}
            for (part, experts), parameters in groups.items()
        ],
        betas=recipe.optimizer.betas,
        eps=recipe.optimizer.eps,
        weight_decay=recipe.optimizer.weight_decay,
        fused=True,
    )
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if is_stage_3:
        internals.coalesce_without_slicing()
        internals.remember_walks(model)
        internals.gather_lasting_weights_together(engine)
    else:
        internals.sum_gradients_in_few_kernels(engine)
    return engine


def _build_model(family: Family[Any], config: dict[str, Any], choice: Choice) -> nn.Module:
    dtype = torch.float16 if config["fp16"]["enabled"] else torch.float32
    dtype = torch.bfloat16 if config["bf16"]["enabled"] else dtype
    device, settings = torch.device(get_accelerator().current_device_name()), family.recipe.lora
    is_stage_3 = config["zero_optimization"]["stage"] == 3
    placing = deepspeed.zero.Init(config_dict_or_path=config) if is_stage_3 else _on(device, dtype)
    if choice.experts == 1 and not (settings and settings.quantize):
        with placing:
            return build_trainable(family, settings)

    group = ExpertGroup(choice.experts) if choice.experts > 1 else None
    with device:
        model = build_shapes(family, settings, group)
    shared_out = tuple(f"{name}." for name in routed_experts(model))

    def prepare(name: str, parameter: nn.Parameter) -> None:
        if group and name.startswith(shared_out):
            internals.place_as_expert(parameter, group.name)

    with placing:
        allocate(model, dtype, prepare)
    return model


@contextmanager
def _on(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Rounds each parameter as it is made, so that the model is never whole in fp32."""

    def round_off(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)

    with device, nn.modules.module.register_module_parameter_registration_hook(round_off):
        yield


def adapt_blocks(
    model: nn.Module, family: Family[Any], choice: Choice, is_stage_3: bool, compiler: Compiler
) -> None:
    """Fits the repeated blocks to ZeRO-3, and to the run's choices of memory and speed."""
    for number, block in enumerate(blocks_of(model, family)):
        if is_stage_3:
            _make_leaf(block)
        plain = block.forward
        training = eager = choice.recompute.wrapped(plain, number)
        if choice.compiles_whole_blocks:
            training = compiler.compile(eager)
        elif choice.compile:
            training = choice.recompute.wrapped(compiler.compile(plain), number)
        if family.recipe.train.activation_offload:
            training = offloading(training, block)
        if training is not plain:
            block.forward = _when_training(training, eager, plain)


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


def _when_training(training: Forward, eager: Forward, plain: Forward) -> Forward:
    """Validation, previews and packs of at most one row are too rare to deserve graphs.

    Such a pack is still recomputed, as the other ranks will repeat the block's collectives.
    """

    def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return plain(hidden, *args, **kwargs)
        return (training if hidden.shape[:-1].numel() > 1 else eager)(hidden, *args, **kwargs)

    return forward
