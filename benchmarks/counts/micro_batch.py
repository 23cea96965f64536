"""One micro-batch as the training loop runs it, on any device or on shapes alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ds_train.distributed.engine import adapt_blocks
from ds_train.distributed.internals import GradientSums
from ds_train.distributed.layout.meta_model import MetaModel
from ds_train.errors import UserError
from ds_train.family import Family
from ds_train.nn.execution.compiling import Compiler
from ds_train.nn.execution.transfer import to_device

from .graphs import counted_compiler
from .kernels import operators_of
from .plan import Plan
from .tally import META, Tally


def trainer(
    plan: Plan, family: Family[Any], model: nn.Module, inputs: Any, compiler: Compiler
) -> Callable[[], None]:
    """A function that runs the forward pass and the backward pass, and sums the gradients."""
    need = plan.need
    adapt_blocks(model, family, need.choice, need.zero.stage_on(need.gpus.count) == 3, compiler)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    sums = GradientSums({each: each.new_zeros(each.numel(), dtype=torch.float) for each in trained})

    def run() -> None:
        terms = family.losses(model, inputs).sums.values()
        sum(total / len(terms) for total in terms).backward()
        sums.add_the_rest()

    return run


def count(plan: Plan, batch: Any, device: str) -> Tally:
    """`device` is the type of device that the meta device stands for."""
    if plan.estimator.recipe.train.activation_offload:
        raise UserError("train.activation_offload cannot be counted. Leave it off.")
    family = plan.estimator.meta_family.family
    model = MetaModel.of(family, family.recipe.lora, plan.dtype).model
    with operators_of(device), counted_compiler(device), Tally() as tally:
        with torch.no_grad():
            inputs = family.prepare(to_device(batch, META))
        run = trainer(plan, family, model, inputs, compiler := Compiler())
        run()  # it compiles, and moves constants to the device
        tally.reset()
        run()
    if compiler.has_failed:
        raise UserError("compiling failed, so the count would be that of another path.")
    return tally
