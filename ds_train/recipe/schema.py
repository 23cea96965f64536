"""The keys that every family's recipe has. A family extends these sections with its own."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from ds_train.errors import SourceError, suggest
from ds_train.recipe.data_schema import DataSection, Source, as_list
from ds_train.recipe.option_schema import (
    EvaluationSection,
    FinalExportSection,
    LoraSection,
    PreferenceSection,
    ProfileSection,
    WandbSection,
)
from ds_train.recipe.train_schema import (
    EmaSection,
    OptimizerSection,
    ParallelSection,
    ScheduleSection,
    TrainSection,
)
from ds_train.recipe.validation import (
    Count,
    HubSection,
    Location,
    Name,
    Positive,
    Section,
    Whole,
    path_alone,
)

# Two ways to say one thing. Setting either drops an inherited value of the other.
ALTERNATIVES = (
    ("train", "steps", "epochs"),
    ("train", "batch_size", "batch_tokens"),
    ("schedule", "warmup_steps", "warmup_ratio"),
)
METRICS = ("exact", "number", "choice", "clip")


class RunSection(Section):
    dir: Name
    """The run folder. By default it is named after the recipe, as in `runs/lumina-tiny`."""
    seed: Whole = 0
    """Decides the initial weights, the order of the data and each sample's random choices."""
    max_minutes: Positive | None = None
    """Save and exit once this start of the run has taken so long."""
    silent_seconds: Annotated[float, Field(ge=2)] = 120
    """A rank that gives no sign of life for so long ends the job."""
    stuck_minutes: Positive | None = 20
    """The job ends if no rank advances for so long. With null, there is no limit."""

    @property
    def path(self) -> Path:
        return Path(self.dir).expanduser()


class ModelSection(HubSection):
    hub_keys: ClassVar[tuple[str, ...]] = ("init_from",)

    init_from: Location | None = None
    """A run folder, a checkpoint, or published weights (a file, a folder or a Hub name)."""
    revision: Name | None = None
    """A branch, tag or commit of that Hub name. By default, the latest when the run begins."""
    init_ema: bool = False
    """Start from the EMA weights instead of the raw ones."""
    init_allow: tuple[str, ...] = ()
    """Patterns of tensor names that may be missing, of another shape, or left over."""
    ignore_config_keys: tuple[Name, ...] = ()
    """Keys of a published config that would be refused, but do not change the model's function."""

    def allowed_differences(self) -> tuple[str, ...]:
        return self.init_allow


class CheckpointSection(Section):
    every: Whole = 1000
    """Steps between checkpoints. One is always written at the end; with 0, only then."""
    every_epochs: Positive | None = None
    """Also save each time that so many more epochs have passed. It may be a fraction."""
    every_minutes: Positive | None = 30
    """Also save when the last checkpoint is so old."""
    background: bool = True
    """Write while training goes on, from a copy in the host's memory."""
    keep: Count | None = None
    """How many of the latest checkpoints to keep, beside the best. By default, all."""
    keep_timed: Count | None = 2
    """A checkpoint that only `every_minutes` asked for is removed once there are so many later
    ones. With null, the default if you set `every_minutes`, it is kept like any other."""
    keep_base: bool = False
    """Store a LoRA run's frozen weights even where they are those of a commit on the Hub."""

    @model_validator(mode="before")
    @classmethod
    def _stated_minutes_are_kept(cls, values: Any) -> Any:
        is_stated = isinstance(values, dict) and "every_minutes" in values
        return {"keep_timed": None} | values if is_stated else values


class LogSection(Section):
    every: Count = 10
    """Steps between logged lines."""
    peak_tflops: Positive | None = None
    """One device's peak TFLOP/s, for MFU. By default it is looked up or measured."""
    wandb: WandbSection | None = None
    """Also log to Weights & Biases."""


class ValidationSection(Section):
    sources: tuple[Annotated[Source, BeforeValidator(path_alone)], ...] = ()
    """Data to validate on, beside what `data.sources` hold out. Each has a source's keys, but for
    those that mix, weigh or hold out."""
    every: Whole = 1000
    """Steps between validations. One is always made at the end; with 0, only then."""
    at_start: bool = False
    """Also validate the weights that the run starts from, as step 0."""
    weights: Literal["auto", "raw", "ema"] = "auto"
    """Which weights are validated. `auto` is the EMA if there is one."""
    metric: Name = "loss"
    """What makes the best checkpoint: `loss`, a `loss/TERM`, `preference/accuracy`, `accuracy`,
    one of the `metrics`, or a figure that the family generates, such as
    `generated/det/box_iou`."""
    goal: Literal["auto", "min", "max"] = "auto"
    """Which way that improves. With `auto`, only what is named a loss or an error should fall."""
    metrics: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    """Scores of what is generated: `exact`, `number`, `choice`, `clip` or `module:function`."""
    limit: Count | None = None
    """They are taken on so many samples of each source. By default, on all."""
    clip_model: Location = "google/siglip2-base-patch16-224"
    """The CLIP or SigLIP model of the metric `clip`."""
    examples: Whole = 4
    """How many validation questions the model answers, in families that write text."""

    @property
    def generating_metrics(self) -> list[str]:
        """`metrics`, and the one that `metric` needs."""
        names, (needed, *_) = [*self.metrics], self.metric.split("/")
        if needed in METRICS or ":" in needed:
            names.append(needed)
        elif needed == "accuracy" and set(names) <= {"clip"}:
            names.append("exact")
        return list(dict.fromkeys(names))

    @property
    def is_maximised(self) -> bool:
        is_a_fault = re.search("(?<![a-z])(loss|error)(?![a-z])", self.metric.rpartition(":")[2])
        return not is_a_fault if self.goal == "auto" else self.goal == "max"


class Request(NamedTuple):
    """A preview, as a recipe states it."""

    text: str
    image: str | None
    entry: Section | None = None
    """Its own keys, in a family whose prompts have any."""


class SampleSection(Section):
    every: Whole = 1000
    """Steps between previews. One is always made at the end; with 0, only then."""
    prompts: tuple[str, ...] = ()
    """What the previews show. With none, there are no previews."""
    images: tuple[Location | None, ...] = ()
    """For families that read images: for each prompt a file, `builtin:scenes/N`,
    `builtin:modalities/N` or null."""
    seed: Whole = 0
    """Decides the noise and the sampled tokens. The previews take it and the seeds after it."""
    batch_size: Count = 32
    """The most prompts that a rank generates for at once."""
    batch_tokens: Count = 16_384
    """Fewer run at once if their tokens, cached or new, would exceed this."""

    def requests(self) -> list[Request]:
        images = self.images or [None] * len(self.prompts)
        return [Request(*pair) for pair in zip(self.prompts, images, strict=True)]

    @model_validator(mode="after")
    def _images_have_prompts(self) -> Self:
        if self.images and len(self.images) != len(self.prompts):
            raise ValueError(f"images needs one entry for each of the {len(self.prompts)} prompts.")
        return self


class Recipe(Section):
    parts: ClassVar[tuple[str, ...]] = ("model",)
    """The names that `optimizer.part_lr` may use."""
    kin: ClassVar[tuple[str, ...]] = ()
    """Other families whose runs it can start from."""
    weighs_samples: ClassVar[bool] = False
    """Whether the family's `Losses.per_sample` keeps its gradient, as `loss_weight` needs."""
    may_route: ClassVar[bool] = False
    """Whether the family's model can have routed experts. Internal."""

    family: Name
    """A bundled family's name, or `module:attribute` for your own."""
    deepspeed: Name = "zero3"
    """A bundled ZeRO config's name, the path of a JSON file, or `auto` for the fastest bundled
    config that fits."""
    run: RunSection
    model: ModelSection = ModelSection()
    data: DataSection
    train: TrainSection
    parallel: ParallelSection = ParallelSection()
    optimizer: OptimizerSection = OptimizerSection()
    schedule: ScheduleSection = ScheduleSection()
    ema: EmaSection = EmaSection()
    checkpoint: CheckpointSection = CheckpointSection()
    log: LogSection = LogSection()
    validation: ValidationSection = ValidationSection()
    sample: SampleSection = SampleSection()
    lora: LoraSection | None = None
    """Train low-rank adapters, and freeze the model's own weights."""
    preference: PreferenceSection | None = None
    """Train on pairs of a chosen and a rejected sample, by DPO."""
    export: FinalExportSection | None = None
    """Export a checkpoint when the run has finished."""
    evaluation: EvaluationSection | None = None
    """Start a command in the background for each saved checkpoint."""
    profile: ProfileSection | None = None
    """Trace some steps with PyTorch's profiler."""

    @classmethod
    def opens(cls, config: Mapping[str, Any]) -> bool:
        """Whether this is the config.json of a published model that the family can run as it is."""
        return False

    @classmethod
    def values_of_published(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """The keys that such a model needs, beside `model.init_from`."""
        return {}

    def completed(self, run: Mapping[str, Any] | None = None) -> Self:
        """With the keys filled whose defaults depend on the weights that the run starts from.

        `run` is the stored recipe of those weights, if they are a checkpoint's.
        """
        return self

    def presets(self) -> Mapping[str, Sequence[str]]:
        """For `ds-train check`: by Hub name, overrides that give the same sizes without it."""
        return {}

    def sketched(self) -> Self:
        """After those overrides, with sizes in place of what else it would fetch."""
        return self

    def with_sources_replaced(self, replace: Callable[[Source], Sequence[Source]]) -> Self:
        """Each source of training and of validation, by those that `replace` gives for it."""
        sections = {}
        for name, section in (("data", self.data), ("validation", self.validation)):
            try:
                sources = tuple(each for one in section.sources for each in replace(one))
            except SourceError as error:
                raise SourceError(error.problem, f"{name}.sources") from None
            sections[name] = section.model_copy(update={"sources": sources})
        return self.model_copy(update=sections)

    @property
    def has_validation_data(self) -> bool:
        return bool(self.validation.sources) or any(each.holdout for each in self.data.sources)

    def columns_read(self) -> Collection[str] | None:
        """The names that a source's `columns` may fill. With None, any."""
        return None

    @model_validator(mode="after")
    def _mapped_columns_are_read(self) -> Self:
        if (known := self.columns_read()) is not None and self.preference:
            known = (*known, "chosen", "rejected")
        for source in (*self.data.sources, *self.validation.sources):
            for name in source.columns:
                if known is not None and name not in known:
                    fix = f"Write our name, then yours. {suggest(name, known)}"
                    if name in ("chosen", "rejected"):
                        fix = "Give the recipe a 'preference' section."
                    raise ValueError(
                        f"the columns of {source.path} map a column to '{name}', which is never "
                        f"read. {fix}"
                    )
        return self

    @model_validator(mode="after")
    def _losses_can_be_weighted(self) -> Self:
        weights = (w for s in self.data.sources for w in (s.loss_weight, s.prior_loss_weight))
        if not self.weighs_samples and any(weight != 1 for weight in weights):
            raise ValueError(
                f"a loss weight needs each sample's loss, and the recipe of {self.family} does not "
                "set weighs_samples. Remove the weight."
            )
        return self

    @model_validator(mode="after")
    def _expert_settings_apply(self) -> Self:
        if self.parallel.experts not in (1, "auto") and not self.may_route:
            raise ValueError(f"parallel.experts: {self.family} has no routed experts. Set it to 1.")
        if self.optimizer.router_bias_lr and (self.lora or not self.may_route):
            why = (
                "LoRA freezes the routers" if self.lora else f"{self.family} has no routed experts"
            )
            raise ValueError(f"optimizer.router_bias_lr: {why}. Set it to 0.")
        if self.optimizer.router_bias_lr and self.preference:
            raise ValueError("optimizer.router_bias_lr would change the reference. Set it to 0.")
        return self

    @model_validator(mode="after")
    def _mandatory_sources_fit_a_step(self) -> Self:
        train, sources = self.train, self.data.sources
        needed = sum(source.mandatory for source in sources) + 1
        key = "batch_warmup_start" if train.batch_warmup_steps else "batch_size"
        if train.batch_size and getattr(train, key) < needed:
            raise ValueError(
                f"train.{key} must be at least {needed}, for a weighted sample to follow the "
                "mandatory ones."
            )
        return self

    @model_validator(mode="after")
    def _chosen_weights_exist(self) -> Self:
        if self.validation.weights == "ema" and self.ema.decay is None:
            raise ValueError("validation.weights is ema, but none is kept. Set ema.decay.")
        if self.export and self.export.ema and self.ema.decay is None:
            raise ValueError("export.ema is on, but none is kept. Set ema.decay.")
        if self.export and self.export.adapter and self.lora is None:
            raise ValueError("export.adapter is on, but there are no adapters. Set lora.rank.")
        return self

    @model_validator(mode="after")
    def _parts_exist_and_one_trains(self) -> Self:
        named = dict.fromkeys(self.optimizer.part_lr, "optimizer.part_lr")
        named |= dict.fromkeys(self.lora.full_parts if self.lora else (), "lora.full_parts")
        for part, key in named.items():
            if part not in self.parts:
                raise ValueError(
                    f"{key}: the model has no part '{part}'. {suggest(part, self.parts)}"
                )
            if key == "lora.full_parts" and not self.optimizer.peak_lr(part):
                raise ValueError(
                    f"{key}: '{part}' is frozen. Give it a learning rate, or leave it out."
                )
        if not any(self.optimizer.peak_lr(part) for part in self.parts):
            raise ValueError("every part is frozen. Set optimizer.lr above 0.")
        return self
