"""The DeepSpeed settings that a ZeRO config may hold.

DeepSpeed ignores many misspelt keys and takes seconds to import, so its keys are listed here. A
test compares them with the installed release. A key left out keeps DeepSpeed's default.
"""

from typing import Literal

from ds_train.recipe.validation import Count, NonNegative, Section, Whole

DataType = Literal["fp32", "bf16", "fp16"]


class Offload(Section):
    device: Literal["none", "cpu"] | None = None
    pin_memory: bool | None = None
    buffer_count: Whole | None = None


class ParameterOffload(Offload):
    buffer_size: Whole | None = None
    max_in_cpu: Whole | None = None


class OptimizerOffload(Offload):
    fast_init: bool | None = None
    ratio: Literal[1] | None = None


class LeafModules(Section):
    classes: list[str] | None = None
    names: list[str] | None = None
    name_suffixes: list[str] | None = None


class ZeroOptimization(Section):
    stage: Literal[1, 2, 3]
    contiguous_gradients: bool | None = None
    overlap_comm: bool | None = None
    reduce_scatter: bool | None = None
    reduce_bucket_size: Count | None = None
    use_multi_rank_bucket_allreduce: bool | None = None
    allgather_partitions: bool | None = None
    allgather_bucket_size: Whole | None = None
    ignore_unused_parameters: bool | None = None
    sub_group_size: Whole | None = None
    offload_param: ParameterOffload | None = None
    offload_optimizer: OptimizerOffload | None = None
    stage3_prefetch_bucket_size: Whole | None = None
    stage3_param_persistence_threshold: Whole | None = None
    stage3_model_persistence_threshold: Whole | None = None
    stage3_max_live_parameters: Whole | None = None
    stage3_max_reuse_distance: Whole | None = None
    stage3_gather_16bit_weights_on_model_save: bool | None = None
    stage3_use_all_reduce_for_fetch_params: bool | None = None
    stage3_allgather_sequential: bool | None = None
    zero_hpz_partition_size: Count | None = None
    memory_efficient_linear: bool | None = None
    log_trace_cache_warnings: bool | None = None
    enable_sanity_checks: bool | None = None
    leaf_module: LeafModules | None = None


class Bf16(Section):
    enabled: bool | None = None


class Fp16(Section):
    enabled: bool | None = None
    loss_scale: NonNegative | None = None
    initial_scale_power: Whole | None = None
    loss_scale_window: Count | None = None
    hysteresis: Count | None = None
    consecutive_hysteresis: bool | None = None
    min_loss_scale: Whole | None = None


class DataTypes(Section):
    grad_accum_dtype: DataType | None = None


class OptimizerParams(Section):
    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    torch_adam: bool | None = None
    adam_w_mode: Literal[True] | None = None


class Optimizer(Section):
    type: Literal["AdamW", "adamw", "Adam", "adam"] | None = None
    params: OptimizerParams | None = None


class SchedulerParams(Section):
    warmup_min_lr: float | None = None
    warmup_max_lr: float | None = None
    warmup_num_steps: Whole | None = None
    warmup_min_ratio: float | None = None
    cos_min_ratio: float | None = None
    total_num_steps: Whole | None = None
    warmup_type: Literal["linear"] | None = None


class Scheduler(Section):
    type: Literal["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"] | None = None
    params: SchedulerParams | None = None


class FlopsProfiler(Section):
    enabled: bool | None = None
    profile_step: Whole | None = None
    module_depth: int | None = None
    top_modules: Whole | None = None
    detailed: bool | None = None
    output_file: str | None = None


class CommsLogger(Section):
    enabled: bool | None = None
    verbose: bool | None = None
    prof_all: bool | None = None
    prof_ops: list[str] | None = None
    debug: bool | None = None


class ZeroFile(Section):
    zero_optimization: ZeroOptimization
    bf16: Bf16 | None = None
    fp16: Fp16 | None = None
    data_types: DataTypes | None = None
    communication_data_type: DataType | None = None
    optimizer: Optimizer | None = None
    scheduler: Scheduler | None = None
    gradient_clipping: NonNegative | None = None
    train_batch_size: Count | None = None
    train_micro_batch_size_per_gpu: Count | None = None
    gradient_accumulation_steps: Count | None = None
    zero_allow_untested_optimizer: bool | None = None
    steps_per_print: Count | None = None
    wall_clock_breakdown: bool | None = None
    memory_breakdown: bool | None = None
    dump_state: bool | None = None
    flops_profiler: FlopsProfiler | None = None
    comms_logger: CommsLogger | None = None
