"""The recipe keys of a step: its batch, its precision, the optimizer, the schedule and the EMA."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ds_train.recipe.validation import (
    Count,
    Decay,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Whole,
    one_of,
)

Precision = Literal["fp32", "tf32", "bf16", "fp16"]
Attention = Literal["auto", "sdpa", "flash", "flex"]


class TrainSection(Section):
    steps: Count | None = None
    """The length of the run in steps."""
    epochs: Positive | None = None
    """The length of the run in epochs, instead of `steps`."""
    batch_size: Count | None = None
    """Samples per step, over all ranks."""
    batch_tokens: Count | None = None
    """Tokens per step, over all ranks, instead of `batch_size`."""
    batch_warmup_steps: Whole = 0
    """The batch grows in a line to its full size over this many steps."""
    batch_warmup_start: Count = 1
    """The first step's batch under that warm-up, in samples or in tokens as the full one is."""
    micro_batch_tokens: Annotated[Count | Literal["auto"], one_of("a count above 0, or auto")] = (
        16_384
    )
    """The most tokens in a micro-batch. A longer sample goes alone. `auto` is the
    most that fit."""
    micro_batch_tiles: Count | None = None
    """The most images, or tiles of them, in a micro-batch. A sample with more goes alone."""
    precision: Literal["auto", Precision] = "auto"
    """`auto` is bf16 on GPUs that have it, fp16 on older ones and fp32 on the CPU."""
    fp32_reduce: bool = True
    """Reduce and accumulate gradients in fp32 under bf16 and fp16."""
    activation_checkpointing: Annotated[
        bool | Literal["selective", "auto"], one_of("true, false, selective or auto")
    ] = False
    """Recompute each block in the backward pass. `selective` keeps its costliest results. `auto`
    recomputes as little as fits, block by block."""
    activation_offload: bool = False
    """Keep what the blocks save for the backward pass in the host's memory."""
    compile: Annotated[bool | Literal["auto"], one_of("true, false or auto")] = "auto"
    """Compile each block, which takes minutes at the first start and needs a C++ compiler. `auto`
    does so on GPUs, if the run is long enough to repay it."""
    memory_gib: Positive | None = None
    """The memory of each device that `auto` settings plan for. By default, what it has free."""
    attention: Attention = "auto"
    """On GPUs, `auto` is `flash` for plain sequences and `flex` for masks."""
    max_bad_steps: Count = 10
    """The run stops after so many steps in a row whose loss or gradients hold NaN or Inf."""
    detect_anomaly: bool = False
    """Stop at the first gradient that is not a number, and show the operation that made it."""
    deterministic: bool = False
    """Use only kernels that give the same bits every time."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for first, second in (("steps", "epochs"), ("batch_size", "batch_tokens")):
            if (getattr(self, first) is None) == (getattr(self, second) is None):
                raise ValueError(f"set exactly one of train.{first} and train.{second}.")
        is_selective = self.activation_checkpointing == "selective"
        if is_selective and self.attention == "flex" and not self.compile:
            raise ValueError("selective checkpointing around flex attention needs train.compile.")
        if self.batch_warmup_start > (full := self.batch_size or self.batch_tokens or 1):
            raise ValueError(f"batch_warmup_start must not exceed the full batch of {full:,}.")
        return self


class ParallelSection(Section):
    experts: Annotated[Count | Literal["auto"], one_of("a count above 0, or auto")] = 1
    """Expert parallelism: so many ranks share each layer's routed experts, and send each other
    tokens instead of weights. `auto` is the number that is predicted to be the fastest."""


class OptimizerSection(Section):
    lr: NonNegative = 1e-4
    """AdamW's peak learning rate."""
    part_lr: dict[str, NonNegative] = Field(default_factory=dict)
    """Peak learning rates for named parts of the model. Zero freezes a part."""
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    """AdamW's moment decays."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """Applies to every trained parameter."""
    clip: NonNegative = 1.0
    """The largest global gradient norm. Zero turns clipping off."""
    router_bias_lr: NonNegative = 0.0
    """Each update moves a routed expert's bias by this much toward an even load. It is for
    training from scratch, where 0.001 is usual."""

    def peak_lr(self, part: str) -> float:
        return self.part_lr.get(part, self.lr)


class ScheduleSection(Section):
    kind: Literal["constant", "cosine", "linear", "wsd"] = "constant"
    """How the learning rate moves after the warm-up. `wsd` is warmup-stable-decay: it stays at the
    peak, and then falls in a line."""
    warmup_steps: Whole | None = None
    """The length of the linear warm-up."""
    warmup_ratio: Fraction | None = None
    """The warm-up as a fraction of the run, instead of `warmup_steps`."""
    start: Fraction = 0.0
    """The learning rate at which the warm-up starts, as a fraction of the peak."""
    stable_ratio: Decay | None = None
    """The fraction of the run after which the decay begins. By default 0.8 under `wsd`, and
    otherwise the end of the warm-up."""
    floor: Fraction = 0.0
    """The learning rate at which the decay ends, as a fraction of the peak."""
    decay_ratio: Annotated[Fraction, Field(gt=0)] = 1.0
    """The fraction of the run after which it has reached that floor."""

    @property
    def decay_start(self) -> float:
        if self.stable_ratio is None:
            return 0.8 if self.kind == "wsd" else 0.0
        return self.stable_ratio

    @model_validator(mode="after")
    def _a_decay_follows(self) -> Self:
        if self.stable_ratio and self.kind == "constant":
            raise ValueError("stable_ratio needs a decay. Set schedule.kind to wsd.")
        if self.decay_start >= self.decay_ratio:
            raise ValueError(f"stable_ratio ({self.decay_start:g}) must lie below decay_ratio.")
        return self

    @model_validator(mode="after")
    def _warmup_is_given_once(self) -> Self:
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("set only one of schedule.warmup_steps and schedule.warmup_ratio.")
        return self


class EmaSection(Section):
    decay: Decay | None = None
    """The decay per update of the weights' moving average. With null, none is kept."""
