"""Every private DeepSpeed attribute that ds_train touches.

tests/distributed/test_internals.py fails when a release moves one of them.
"""

import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.module_inject import auto_ep_layer
from deepspeed.runtime import bf16_optimizer, compiler
from deepspeed.runtime.zero import partition_parameters, partitioned_param_coordinator, stage3
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import groups
from torch import Tensor, nn

from ds_train.distributed import coalescing

Engine = Any  # a DeepSpeedEngine, which has no type annotations
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_LARGE = 2**20  # elements. Adding fewer takes less time than launching the kernel that does so


class Fragment(NamedTuple):
    """The part of a trained parameter that lies in one of this rank's flat fp32 buffers."""

    master: Tensor
    in_master: slice
    start: int
    """Of that part, in the flattened parameter."""


def prepare(device: torch.device) -> None:
    """Before the ranks connect."""
    _import_muon_uncompiled()
    # DeepSpeed still calls these by their older names, which a user can do nothing about.
    warnings.filterwarnings("ignore", ".*(all_gather_into|reduce_scatter)_tensor", FutureWarning)
    # As it starts, this optimizer collects garbage and prints the memory in use, time after time.
    bf16_optimizer.see_memory_usage = lambda *_, **__: None
    if device.type == "cuda":
        # Or the gradients' norm is taken of an fp64 copy. A GPU sums in a tree, so fp32 is enough.
        get_accelerator().is_fp64_supported = lambda: False
        return
    # Otherwise start-up compiles a shared-memory operator, which takes a minute and a compiler.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    # DeepSpeed refuses fp16 on CPUs without native instructions, although torch emulates them.
    get_accelerator().is_fp16_supported = lambda: True


def _import_muon_uncompiled() -> None:
    """Each stage imports Muon to ask whether it is in use, and Muon would load all of Inductor."""
    compile, compiler.compile = compiler.compile, lambda: lambda function: function
    try:
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    finally:
        compiler.compile = compile


def give_new_groups(timeout: timedelta) -> None:
    """DeepSpeed's own groups, in which it does all its work, would get NCCL's ten minutes."""
    deepspeed.comm.comm.cdb.new_group = partial(torch.distributed.new_group, timeout=timeout)


def sum_gradients_in_few_kernels(engine: Engine) -> None:
    """For stage 1 in bf16, whose optimizer would keep each gradient beside its fp32 sum, and cast,
    add, measure and clip them one by one."""
    zero = engine.optimizer
    if not isinstance(zero, bf16_optimizer.BF16_Optimizer):
        return
    pairs = zip(chain(*zero.bf16_groups), chain(*zero.fp32_groups_gradients), strict=True)
    sums, flats = GradientSums(dict(pairs)), zero.fp32_groups_gradients_flat
    zero.update_hp_grads = lambda clear_lp_grads: sums.add_the_rest()
    zero.get_grads_for_norm = lambda for_clipping=False: flats if for_clipping else (flats, {})


def gather_lasting_weights_together(engine: Engine) -> None:
    """Stage 3 gathers the weights that persist through a step by one collective each.

    Here they come in a few large ones, before the first forward pass that needs them.
    """
    zero, parameters = engine.optimizer, list(engine.module.parameters())
    lasting, zero.persistent_parameters = zero.persistent_parameters, []
    zero.parameter_offload.partition_all_parameters()
    if len(lasting) == len(parameters):
        # Nothing is left to fetch or to release, and frozen weights stay from step to step.
        zero.parameter_offload._remove_module_hooks()
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        zero._partition_all_parameters = lambda: trained[0].partition(trained)

    def gather(*_: Any) -> None:
        missing = [each for each in lasting if each.ds_status == ZeroParamStatus.NOT_AVAILABLE]
        for bucket in _in_buckets(missing, engine.zero_allgather_bucket_size()):
            bucket[0].all_gather_coalesced(bucket).wait()
        if not get_accelerator().is_synchronized_device():
            # The other weights are gathered on a stream of their own, which would not wait for
            # an update, or a swap with the EMA, that is still being written.
            written = torch.cuda.current_stream().record_event()
            zero._get_param_coordinator().wait_for_external_allgather_dependencies([written])

    engine.module.register_forward_pre_hook(torch.no_grad()(gather), prepend=True)


def _in_buckets(parameters: Sequence[Any], size: int) -> Iterator[list[Any]]:
    """Under hybrid sharding, those with a copy in the host are gathered in another group."""
    for has_copy in (False, True):
        bucket, numel = [], 0
        for each in (p for p in parameters if (p.ds_secondary_tensor is not None) == has_copy):
            bucket.append(each)
            if (numel := numel + each.ds_numel) >= size:
                yield bucket
                bucket, numel = [], 0
        if bucket:
            yield bucket


def coalesce_without_slicing() -> None:
    """Stage 3's host time then no longer grows with the number of ranks."""
    stage3.reduce_scatter_coalesced = _reduce_scatter
    partition_parameters.AllGatherCoalescedHandle.wait = _finish_gather


@torch.no_grad()
def _reduce_scatter(gradients: list[Tensor], group: Any) -> list[Tensor]:
    rank, ranks = group.rank(), group.size()
    buffer = coalescing.interleave(gradients, ranks).div_(ranks)
    deepspeed.comm.reduce_scatter_fn(buffer[rank], buffer.view(-1), group=group)
    return coalescing.own_partitions(
        buffer[rank], [each.numel() for each in gradients], rank, ranks
    )


def _finish_gather(handle: Any, handle_dependency: bool = True) -> None:
    if handle.complete:
        return
    handle.allgather_handle.wait()
    parameters, own = handle.params, handle.partitions[0]  # the first row of the buffer
    buffer = own.as_strided((handle.world_size, len(own)), (len(own), 1))
    copies = parameters[0].ds_secondary_tensor_num_of_groups if handle.use_secondary_tensor else 1
    partitions = [each.ds_tensor.ds_numel * copies for each in parameters]
    flats = coalescing.deinterleave(buffer, partitions, [each.ds_numel for each in parameters])
    for parameter, flat in zip(parameters, flats, strict=True):
        parameter.data = flat.view(parameter.ds_shape).to(parameter.ds_tensor.dtype)
        parameter.ds_status = ZeroParamStatus.AVAILABLE
    handle.complete = True
    if not get_accelerator().is_synchronized_device():  # the buffer is another stream's
        if handle_dependency:
            buffer.record_stream(get_accelerator().current_stream())
        else:
            type(handle).data_buffer.append(buffer)


def remember_walks(model: nn.Module) -> None:
    """Stage 3 walks the model's tree dozens of times in a step, though the tree never changes."""
    modules = list(model.modules())
    vars(model)["modules"] = lambda: iter(modules)
    listed = cache(lambda module, recurse: list(module.named_parameters(recurse=recurse)))
    partitioned_param_coordinator.get_all_parameters = lambda module, recurse=False: chain(
        listed(module, recurse), module.ds_external_parameters()
    )


def new_expert_group(size: int) -> tuple[str, Any]:
    """Its name, and this rank's process group. Collective."""
    groups._create_expert_and_data_parallel(size)
    return (name := f"ep_size_{size}"), groups._get_expert_parallel_group(name)


def place_as_expert(parameter: Any, group_name: str) -> None:
    """ZeRO then partitions it, and sums its gradients, among ranks with the same experts."""
    parameter.allreduce, parameter.ds_zero_placement_family = False, "autoep_expert"
    parameter.group_name = parameter.ds_zero_partition_group_name = group_name
    parameter.ds_zero_partition_process_group = groups._get_expert_data_parallel_group(group_name)


def expert_group_of(parameter: Tensor) -> str | None:
    return getattr(parameter, "group_name", None)


def announce_trained_experts(model: nn.Module) -> None:
    """Stage 2 heeds the optimizer's groups of experts only in a model that has an AutoEP layer."""

    class Marker(auto_ep_layer.AutoEPMoELayer):
        def __init__(self) -> None:
            nn.Module.__init__(self)
            self.num_experts = 0

        def set_deepspeed_parallelism(self, *_: Any, **__: Any) -> None:
            pass

    model.add_module("autoep_marker", Marker())


def exchange_counts(counts: Tensor, group: Any) -> tuple[list[int], list[int], Tensor]:
    size = group.size()
    return auto_ep_layer._split_plan_from_expert_counts(counts, size, len(counts) // size, group)


def exchange_rows(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    return auto_ep_layer._AllToAllV.apply(group, rows, sent, received)


def full_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def weight_type(engine: Engine) -> torch.dtype:
    return engine.get_data_types()[0]


def is_partitioned(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_tensor")


def partition(parameter: Any) -> tuple[Tensor, int]:
    """At stage 3: this rank's elements in the model's precision, and where they start."""
    size = parameter.ds_tensor.numel()
    start = min(parameter.ds_zero_partition_rank * size, parameter.ds_numel)
    return parameter.ds_tensor.data[: parameter.ds_numel - start], start  # without padding


def storage_of(parameter: Any) -> Tensor:
    """What the model's next forward pass takes its values from."""
    return parameter.ds_tensor if is_partitioned(parameter) else parameter


@torch.no_grad()
def release_gathered(engine: Engine, after_forward_alone: bool) -> None:
    """At stage 3, so that the trained weights are gathered anew. It works between micro-batches."""
    if engine.zero_optimization_stage() < 3:
        return
    zero = engine.optimizer
    zero._partition_all_parameters()
    for parameter in engine.module.parameters():
        if parameter.requires_grad:
            parameter.ds_secondary_tensor = None
    # Prefetching follows a recorded pass. One without a backward pass would be found wrong by the
    # next, time after time, and nothing would ever be prefetched.
    if after_forward_alone and (coordinator := zero._get_param_coordinator()).is_record_trace():
        coordinator._invalidate_trace()


def fragment(engine: Engine, parameter: Any) -> Fragment | None:
    """None where other ranks hold all of the parameter, as happens below stage 3."""
    if is_partitioned(parameter):
        zero = engine.optimizer
        group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
        values, start = partition(parameter)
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
    numbered = enumerate(engine.basic_optimizer.param_groups)
    return [(group["params"][0], number) for number, group in numbered]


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
    name = "clear_hp_grads" if isinstance(zero, bf16_optimizer.BF16_Optimizer) else "zero_grad"
    step, drop = zero.step, getattr(zero, name)

    def looking_first(*arguments: Any, **keywords: Any) -> None:
        if zero.overflow:
            look()
        drop(*arguments, **keywords)

    def watched_step(*arguments: Any, **keywords: Any) -> Any:
        setattr(zero, name, looking_first)
        try:
            return step(*arguments, **keywords)
        finally:
            setattr(zero, name, drop)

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
