"""Merges a ZeRO config with its recipe. The recipe owns each number that both could state."""

import copy
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hjson

from ds_train.errors import UserError
from ds_train.files import read_text
from ds_train.recipe.loading import settings
from ds_train.recipe.names import ZERO_CONFIGS
from ds_train.recipe.schema import Recipe
from ds_train.recipe.train_schema import Precision
from ds_train.recipe.validation import validate
from ds_train.recipe.zero.schema import ZeroFile
from ds_train.recipe.zero.spellings import standardized

# Sizes in elements, for those left out or "auto". DeepSpeed's own reduce bucket takes up to 2 GB.
_BUCKET_SIZES = {"reduce_bucket_size": 50_000_000, "allgather_bucket_size": 200_000_000}
_PERSISTENCE = "stage3_param_persistence_threshold"
_SCHEDULERS = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}
_HALF: tuple[Precision, ...] = ("bf16", "fp16")


@dataclass(frozen=True)
class ZeroConfig:
    path: Path
    values: dict[str, Any]
    """The file's settings, without those that are "auto"."""
    hybrid_per_host: bool
    recipe: Recipe
    recipe_name: str

    @property
    def stage(self) -> int:
        return self.values["zero_optimization"]["stage"]

    def precision(self, device_default: Precision) -> Precision:
        if self.recipe.train.precision != "auto":
            return self.recipe.train.precision
        enabled = {half: self.values.get(half, {}).get("enabled") for half in _HALF}
        allowed = "fp32" if enabled.get(device_default) is False else device_default
        return next((half for half in _HALF if enabled[half]), allowed)

    def check_against_recipe(self, precision: Precision | None) -> None:
        """`precision` is None while the device, and so the meaning of `auto`, is unknown."""
        owned = _owned_by_recipe(self.recipe, precision)
        conflicts = []
        for path, stated in settings(self.values):
            key = ".".join(path)
            if key in owned and not _same(stated, owned[key][1]):
                conflicts.append(
                    f"{self.path}: {key} is {hjson.dumpsJSON(stated)}, which contradicts "
                    f'{owned[key][0]} in {self.recipe_name}. Set it to "auto" or remove it.'
                )
        if conflicts:
            raise UserError("\n".join(conflicts))

    def stage_on(self, num_ranks: int) -> int:
        """A lone rank has nothing to partition, and stage 1 costs it the least."""
        offloads = any(is_offloaded(self.values, what) for what in ("param", "optimizer"))
        return 1 if num_ranks == 1 and not offloads else self.stage

    def may_keep_gathered(self, num_ranks: int) -> bool:
        """Whether the config leaves it to the trainer which weights stay gathered."""
        is_open = _PERSISTENCE not in self.values["zero_optimization"]
        return is_open and self.stage_on(num_ranks) == 3 and not is_offloaded(self.values, "param")

    def against_experts(self) -> str | None:
        """What in it expert parallelism cannot work with."""
        zero = self.values["zero_optimization"]
        if self.hybrid_per_host or zero.get("zero_hpz_partition_size", 1) > 1:
            return "hybrid sharding"
        if self.stage == 1:
            return "stage 1"
        off = [key for key in ("reduce_scatter", "contiguous_gradients") if zero.get(key) is False]
        return f"stage 2 without {off[0]}" if off and self.stage == 2 else None

    def named(self, name: str) -> "ZeroConfig":
        """The config that `deepspeed: auto` has chosen, or else this one."""
        return _load(ZERO_CONFIGS.files()[name], self.recipe, self.recipe_name) if name else self

    def for_deepspeed(
        self,
        precision: Precision,
        num_ranks: int,
        per_host: int,
        keeps_gathered: bool = False,
        compiles: bool = False,
    ) -> dict[str, Any]:
        self.check_against_recipe(precision)
        if (size := self.recipe.parallel.experts) != "auto" and num_ranks % size:
            raise UserError(
                f"parallel.experts ({size}) must divide the {num_ranks} rank(s). Set it to "
                f"{math.gcd(size, num_ranks)}, or to auto."
            )
        config = copy.deepcopy(self.values)
        for key in ("optimizer", "scheduler", "train_batch_size"):
            config.pop(key, None)
        zero = config["zero_optimization"] = _BUCKET_SIZES | config["zero_optimization"]
        if self.hybrid_per_host:
            zero["zero_hpz_partition_size"] = per_host
        if num_ranks % zero.get("zero_hpz_partition_size", 1):
            raise UserError(
                f"{self.path}: zero_hpz_partition_size must divide the {num_ranks} ranks. "
                'Set it to "auto" for the ranks of one host.'
            )
        if self.stage_on(num_ranks) == 1:  # where DeepSpeed cannot overlap while we accumulate
            zero |= {"stage": 1, "overlap_comm": False}
        if keeps_gathered:
            zero[_PERSISTENCE] = sys.maxsize
        # DeepSpeed's own F.linear lets go of gathered weights, at a cost in Python for each call.
        # Compiled blocks would only trace through it.
        if keeps_gathered or compiles:
            zero.setdefault("memory_efficient_linear", False)
        for half in _HALF:
            config.setdefault(half, {})["enabled"] = precision == half
        gradients = _gradient_type(self.recipe, precision)
        return config | {
            # The loop decides how many micro-batches each step has, and scales their losses.
            "managed_gradient_accumulation": False,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self.recipe.optimizer.clip,
            "communication_data_type": gradients,
            "data_types": {"grad_accum_dtype": gradients},
            "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's CPU Adam needs a compiler
            "timers": {"throughput": {"enabled": False}},  # it waits for the GPU at every pass
        }


def is_offloaded(config: Mapping[str, Any], what: str) -> bool:
    """`what` is `param` or `optimizer`."""
    return config["zero_optimization"].get(f"offload_{what}", {}).get("device") == "cpu"


def load_zero_config(recipe: Recipe, recipe_name: str) -> ZeroConfig:
    """Under `deepspeed: auto`, the config from which the choice starts."""
    try:
        is_auto = recipe.deepspeed == "auto"
        path = ZERO_CONFIGS.files()["zero3"] if is_auto else ZERO_CONFIGS.find(recipe.deepspeed)
    except UserError as error:
        raise UserError(f"{recipe_name}: deepspeed: {error}") from None
    return _load(path, recipe, recipe_name)


def _load(path: Path, recipe: Recipe, recipe_name: str) -> ZeroConfig:
    raw = standardized(_parse(path), path)
    checked = validate(ZeroFile, _auto_as_null(raw), lambda _: str(path))
    zero = checked.zero_optimization
    per_host = raw["zero_optimization"].get("zero_hpz_partition_size") == "auto"
    values = checked.model_dump(exclude_none=True)
    if zero.stage != 3 and (
        per_host or is_offloaded(values, "param") or (zero.zero_hpz_partition_size or 1) > 1
    ):
        raise UserError(f"{path}: offload_param and zero_hpz_partition_size need stage 3.")
    config = ZeroConfig(path, values, per_host, _following(checked, recipe), recipe_name)
    if recipe.parallel.experts not in (1, "auto") and (setting := config.against_experts()):
        raise UserError(
            f"{path}: parallel.experts does not work with {setting}. Set deepspeed to zero2 or "
            "zero3, or parallel.experts to 1."
        )
    is_open = config.precision("bf16") != config.precision("fp32")
    config.check_against_recipe(None if is_open else config.precision("fp32"))
    return config


def _following(config: ZeroFile, recipe: Recipe) -> Recipe:
    """A config that asks for gradients in 16 bits gets them, unless the recipe has a say."""
    summed = config.data_types and config.data_types.grad_accum_dtype
    is_half = summed in _HALF or config.communication_data_type in _HALF
    if not is_half or "fp32_reduce" in recipe.train.model_fields_set:
        return recipe
    train = recipe.train.model_copy(update={"fp32_reduce": False})
    return recipe.model_copy(update={"train": train})


def _parse(path: Path) -> dict[str, Any]:
    def refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise UserError(f"{path}: duplicate key '{repeated[0]}'. Keep one.")
        return dict(pairs)

    try:  # DeepSpeed reads its configs as Hjson too, so they may have comments
        raw = hjson.loads(read_text(path), object_pairs_hook=refuse_duplicates)
    except hjson.HjsonDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: invalid JSON: {error.msg}.") from None
    if not isinstance(raw, dict):
        raise UserError(f"{path}: a ZeRO config is a JSON object.")
    return raw


def _auto_as_null(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _auto_as_null(inner) for key, inner in value.items()}
    return None if value == "auto" else value


def _gradient_type(recipe: Recipe, precision: Precision) -> str:
    return precision if precision in _HALF and not recipe.train.fp32_reduce else "fp32"


def _same(stated: Any, wanted: Any) -> bool:
    if isinstance(stated, float) and isinstance(wanted, float):
        return math.isclose(stated, wanted)
    return bool(stated == wanted)


def _owned_by_recipe(recipe: Recipe, precision: Precision | None) -> dict[str, tuple[str, Any]]:
    """For each DeepSpeed key: the recipe setting that decides it, and the value that agrees."""

    def setting(key: str) -> tuple[str, Any]:
        section, name = key.split(".")
        value = getattr(getattr(recipe, section), name)
        return f"{key} ({'unset' if value is None else value})", value

    def implied(key: str, value: Any) -> tuple[str, Any]:
        return setting(key)[0], value

    schedule = recipe.schedule
    # DeepSpeed has no scheduler with a stable phase.
    scheduler = None if schedule.decay_start else _SCHEDULERS.get(schedule.kind)
    warmup = None if schedule.warmup_ratio else schedule.warmup_steps or 0
    owned = {
        "train_batch_size": setting("train.batch_size"),
        "train_micro_batch_size_per_gpu": implied("train.micro_batch_tokens", None),
        "gradient_accumulation_steps": implied("train.micro_batch_tokens", None),
        "gradient_clipping": setting("optimizer.clip"),
        "scheduler.type": implied("schedule.kind", scheduler),
        "scheduler.params.warmup_max_lr": setting("optimizer.lr"),
        "scheduler.params.warmup_min_lr": implied(
            "schedule.start", schedule.start * recipe.optimizer.lr
        ),
        "scheduler.params.warmup_min_ratio": setting("schedule.start"),
        "scheduler.params.cos_min_ratio": setting("schedule.floor"),
        "scheduler.params.warmup_num_steps": implied("schedule.warmup_steps", warmup),
        "scheduler.params.total_num_steps": setting("train.steps"),
    }
    for name in ("lr", "betas", "eps", "weight_decay"):
        owned[f"optimizer.params.{name}"] = setting(f"optimizer.{name}")
    if precision is not None:
        for half in _HALF:
            owned[f"{half}.enabled"] = (f"train.precision ({precision})", precision == half)
        gradients = implied("train.fp32_reduce", _gradient_type(recipe, precision))
        owned["communication_data_type"] = owned["data_types.grad_accum_dtype"] = gradients
    return owned
