"""Every private DeepSpeed attribute that ds_train touches.

tests/engine/test_internals.py fails when a release moves one of them.
"""

from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import partitioned_param_coordinator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn

Engine = Any  # a DeepSpeedEngine, which has no type annotations
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Fragment(NamedTuple):
    """The part of a trained parameter that lies in one of this rank's flat fp32 buffers."""

    master: Tensor
    in_master: slice
    start: int
    """Of that part, in the flattened parameter."""


def prepare_cpu() -> None:
    # Otherwise start-up compiles a shared-memory operator, which takes a minute and a compiler.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    # DeepSpeed refuses fp16 on CPUs without native instructions, although torch emulates them.
    get_accelerator().is_fp16_supported = lambda: True


def keep_weights_whole(engine: Engine) -> None:
    """For a lone rank at stage 3, whose partitions are the weights: each becomes a view of its own.

    DeepSpeed would gather and release them all the same, at a cost in Python for every tensor.
    """
    zero = engine.optimizer
    zero.parameter_offload.partition_all_parameters()
    zero.parameter_offload._remove_module_hooks()
    zero.parameter_offload.partition_all_parameters = lambda: None
    zero.persistent_parameters = []
    for parameter in engine.module.parameters():
        parameter.data = partition(parameter, 0)[0].view(parameter.ds_shape)
        parameter.ds_status = ZeroParamStatus.AVAILABLE


def remember_walks(model: nn.Module) -> None:
    """Stage 3 walks the model's tree dozens of times in a step, though the tree never changes."""
    modules = list(model.modules())
    vars(model)["modules"] = lambda: iter(modules)
    listed = cache(lambda module, recurse: list(module.named_parameters(recurse=recurse)))
    partitioned_param_coordinator.get_all_parameters = lambda module, recurse=False: chain(
        listed(module, recurse), module.ds_external_parameters()
    )


def full_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def is_partitioned(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_tensor")


def partition(parameter: Any, rank: int) -> tuple[Tensor, int]:
    """At stage 3: this rank's elements in the model's precision, and where they start."""
    size = parameter.ds_tensor.numel()
    start = min(rank * size, parameter.ds_numel)
    return parameter.ds_tensor.data[: parameter.ds_numel - start], start  # without padding


def fragment(engine: Engine, parameter: Any) -> Fragment | None:
    """None where other ranks hold all of the parameter, as happens below stage 3."""
    if is_partitioned(parameter):
        zero = engine.optimizer
        group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
        values, start = partition(parameter, engine.global_rank)
        master = zero.fp32_partitioned_groups_flat[group]
        return Fragment(master, slice(offset, offset + len(values)), start)
    if (mapping := parameter._hp_mapping) is None:
        return None
    (master,) = engine.basic_optimizer.param_groups[mapping.param_group_index]["params"]
    offset, numel = mapping.hp_fragment_address.start, mapping.hp_fragment_address.numel
    return Fragment(master, slice(offset, offset + numel), mapping.lp_fragment_address.start)


def masters(engine: Engine) -> list[tuple[Tensor, int]]:
    """This rank's flat fp32 buffers, each with the number of its optimizer group."""
    if engine.zero_optimization_stage() == 3:
        zero = engine.optimizer
        flats = zero.fp32_partitioned_groups_flat
        return [(flat, zero.sub_group_to_group_id[number]) for number, flat in enumerate(flats)]
    groups = engine.basic_optimizer.param_groups
    return [(group["params"][0], number) for number, group in enumerate(groups)]


@torch.no_grad()
def publish_masters(engine: Engine) -> None:
    """Makes the next forward pass use what the master buffers now hold. Collective."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() < 3:
        zero.update_lp_params()
        return
    engine.empty_partition_cache()  # or gathered copies of the old weights would stay in use
    for flat, (master, _) in zip(zero.fp16_partitioned_groups_flat, masters(engine), strict=True):
        flat.copy_(master)
    for parameter in engine.module.parameters():
        if parameter.ds_secondary_tensor is not None:  # hybrid sharding's copy within the host
            parameter.ds_secondary_tensor = None


def before_dropping_gradients(engine: Engine, look: Callable[[], None]) -> None:
    """Calls `look` when DeepSpeed skips an update, while it still holds the step's gradients."""
    zero = engine.optimizer
    step, zero_grad = zero.step, zero.zero_grad

    def looking_first(*arguments: Any, **keywords: Any) -> None:
        if zero.overflow:
            look()
        zero_grad(*arguments, **keywords)

    def watched_step(*arguments: Any, **keywords: Any) -> Any:
        zero.zero_grad = looking_first
        try:
            return step(*arguments, **keywords)
        finally:
            zero.zero_grad = zero_grad

    zero.step = watched_step


def own_gradient(engine: Engine, parameter: Any) -> Tensor | None:
    """This rank's part of a parameter's gradient, summed over the step."""
    if not parameter.requires_grad:
        return None
    if is_partitioned(parameter):
        return engine.optimizer.get_local_fp32_grad_for_param(parameter)
    mapping = parameter._hp_mapping
    return mapping and mapping.get_lp_grad_fragment(parameter._index_in_param_group)


def loss_scaler_state(engine: Engine) -> dict[str, float]:
    """Empty unless fp16's loss scale adapts."""
    if not (engine.fp16_enabled() and engine.dynamic_loss_scale()):
        return {}
    return {name: getattr(engine.optimizer.loss_scaler, name) for name in _SCALER_FIELDS}


def restore_loss_scaler(engine: Engine, state: dict[str, float]) -> None:
    for name in loss_scaler_state(engine).keys() & state.keys():
        setattr(engine.optimizer.loss_scaler, name, state[name])
