"""Builds a family's model inside a DeepSpeed engine. Its weights are filled in afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch._dynamo  # libraries import it late, which fails while zero.Init patches Tensor
from deepspeed.accelerator import get_accelerator
from torch import nn

from ds_train.distributed import internals
from ds_train.distributed.blocks import adapt_blocks
from ds_train.distributed.internals import Engine
from ds_train.distributed.layout.choice import Choice
from ds_train.distributed.trainable import build_trainable
from ds_train.family import Family


def build_engine(family: Family[Any], config: dict[str, Any], choice: Choice) -> Engine:
    """The optimizer has one group per trained part, with its name under `part`."""
    recipe = family.recipe
    is_stage_3 = config["zero_optimization"]["stage"] == 3
    torch.manual_seed(recipe.run.seed)  # buffers are not broadcast, so ranks must build alike
    with deepspeed.zero.Init(config_dict_or_path=config) if is_stage_3 else _on_device(config):
        model, trained = build_trainable(family)
    adapt_blocks(model, family, choice, is_stage_3)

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
