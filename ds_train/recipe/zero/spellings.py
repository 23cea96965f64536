"""Brings a ZeRO config that was written for another trainer to the keys of `schema.py`."""

from pathlib import Path
from typing import Any

from ds_train.errors import UserError
from ds_train.recipe.validation import OTHER_PARALLELISM
from ds_train.recipe.zero.schema import ZeroOptimization

_ZERO = "zero_optimization"
_RENAMED = {
    name.removeprefix("stage3_"): name
    for name in ZeroOptimization.model_fields
    if name.startswith("stage3_")
} | {"stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save"}
_OLD_OFFLOADS = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}
_OF_LOSS_SCALING = (
    *("loss_scale", "loss_scale_window", "initial_scale_power", "hysteresis", "min_loss_scale"),
    "auto_cast",
)
# By section. They tune what ds_train does in its own way, or DeepSpeed itself ignores them.
_NO_EFFECT = {
    "": ("zero_force_ds_cpu_optimizer", "comms_config", "monitor_config"),
    "compile": ("disable", "backend"),
    "bf16": (*_OF_LOSS_SCALING, "immediate_grad_update", "check_grad_overflow"),
    "fp16": ("opt_level",),
    _ZERO: (
        *("round_robin_gradients", "load_from_fp32_weights", "elastic_checkpoint"),
        *("module_granularity_threshold", "stage3_module_granularity_threshold"),
        *("override_module_apply", "compute_grad_norm"),
    ),
    f"{_ZERO}.offload_param": ("nvme_path",),
    f"{_ZERO}.offload_optimizer": ("nvme_path", "pipeline_read", "pipeline_write"),
}
# Each reason with the keys that it refuses, unless they are turned off.
_REFUSED = {
    "set train.activation_checkpointing in the recipe": ("activation_checkpointing",),
    "set train.compile in the recipe": ("compile",),
    "set train.precision in the recipe": ("torch_autocast", "amp", "fp16.auto_cast"),
    "ds_train writes its own checkpoints; see checkpoint.every in the recipe": ("checkpoint",),
    "ds_train writes its own logs to the run folder; see log.wandb in the recipe": (
        *("tensorboard", "csv_monitor", "wandb", "comet"),
    ),
    "set parallel.experts in the recipe": ("expert_parallel",),
    OTHER_PARALLELISM["tensor"]: ("tensor_parallel",),
    OTHER_PARALLELISM["pipeline"]: ("pipeline",),
    OTHER_PARALLELISM["context"]: ("context_parallel_size",),
    OTHER_PARALLELISM["sequence"]: ("sequence_parallel_size",),
    "offloading to NVMe is not supported": ("aio",),
    "the recipe decides the batch and the data": (
        *("autotuning", "elasticity", "data_efficiency", "curriculum_learning"),
    ),
    "the number of GPUs would change the result": (
        *("prescale_gradients", "sparse_gradients", f"{_ZERO}.zero_quantized_weights"),
        *(f"{_ZERO}.zero_quantized_gradients", f"{_ZERO}.zero_quantized_nontrainable_weights"),
    ),
    "ds_train keeps the master weights and the optimizer state in fp32, under torch's AdamW": (
        *("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads"),
        *("bf16.bf16_optimizer_states", f"{_ZERO}.zenflow"),
        f"{_ZERO}.offload_optimizer.super_offload",
    ),
}
_REASONS = {key: reason for reason, keys in _REFUSED.items() for key in keys}


def standardized(config: dict[str, Any], path: Path) -> dict[str, Any]:
    config = _sifted(_renamed(config, {"bfloat16": "bf16"}, path), "", path)
    if isinstance(config.get(_ZERO), dict):
        config[_ZERO] = _zero_section(config[_ZERO], path)
    # Hugging Face's stock configs name WarmupLR whatever schedule their users ask for.
    stated = config["scheduler"].get("params") if isinstance(config.get("scheduler"), dict) else ()
    if isinstance(stated, dict) and stated and all(each == "auto" for each in stated.values()):
        del config["scheduler"]
    return config


def _zero_section(zero: dict[str, Any], path: Path) -> dict[str, Any]:
    zero = _renamed(zero, _RENAMED, path)
    is_pinned = zero.pop("cpu_offload_use_pin_memory", None)
    for old, new in _OLD_OFFLOADS.items():
        if zero.pop(old, False):
            zero.setdefault(new, {"device": "cpu", "pin_memory": is_pinned})
        if isinstance(zero.get(new), dict) and zero[new].get("device") == "nvme":
            raise UserError(f'{path}: {new}: {_REASONS["aio"]}. Set its device to "cpu".')
    return zero | {"stage": 1} if zero.get("stage") == 0 else zero


def _renamed(section: dict[str, Any], names: dict[str, str], path: Path) -> dict[str, Any]:
    if twice := [key for key in section if names.get(key) in section]:
        raise UserError(f"{path}: '{twice[0]}' and '{names[twice[0]]}' are one key. Keep one.")
    return {names.get(key, key): value for key, value in section.items()}


def _sifted(section: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    kept = {}
    for key, value in section.items():
        dotted = f"{name}.{key}".lstrip(".")
        value = _sifted(value, dotted, path) if isinstance(value, dict) else value
        if dotted in _REASONS and _is_on(value):
            raise UserError(f"{path}: remove '{dotted}': {_REASONS[dotted]}.")
        if dotted not in _REASONS and key not in _NO_EFFECT.get(name, ()):
            kept[key] = value
    return kept


def _is_on(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_on(value["enabled"]) if "enabled" in value else any(map(_is_on, value.values()))
    return bool(value) and value != "auto"
