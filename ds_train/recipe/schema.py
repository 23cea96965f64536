"""The keys that every family's recipe has. A family extends these sections with its own."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ds_train.errors import suggest
from ds_train.files import known_encoding
from ds_train.recipe.option_schema import (
    EvaluationSection,
    FinalExportSection,
    LoraSection,
    ProfileSection,
    WandbSection,
)
from ds_train.recipe.validation import (
    Count,
    Fraction,
    HubSection,
    Location,
    Name,
    NonNegative,
    Positive,
    Section,
    Whole,
    also_reads,
    one_of,
    path_alone,
)

Precision = Literal["fp32", "tf32", "bf16", "fp16"]
Attention = Literal["auto", "sdpa", "flash", "flex"]
Layout = Literal["auto", "files", "metadata", "folders", "pairs"]
Decay = Annotated[float, Field(ge=0, lt=1)]

# Two ways to say one thing. Setting either drops an inherited value of the other.
ALTERNATIVES = (
    ("train", "steps", "epochs"),
    ("train", "batch_size", "batch_tokens"),
    ("schedule", "warmup_steps", "warmup_ratio"),
)


class RunSection(Section):
    dir: Name
    """The run folder. By default it is named after the recipe, as in `runs/lumina-tiny`."""
    seed: Whole = 0
    """Decides the initial weights, the order of the data and every draw made for a sample."""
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


@also_reads(str)
def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class HeldOutSource(HubSection):
    repo_type: ClassVar[str] = "dataset"

    path: Name
    """A folder of pictures, tar shards, tables, a META file, a dataset, or a built-in source."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub dataset. By default, the latest when the run begins."""
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """What the logs call it. By default, the end of its path."""
    config: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    """A dataset's config, a list of them, or `all`."""
    split: Annotated[str, Field(pattern=r"^[\w.]+$")] | None = None
    """A dataset's split, by default `train`. Other data that mixes splits needs `train`,
    `validation`, `test` or `all`."""
    stream: bool | None = None
    """Fetch a Hub dataset's parquet files a row group at a time. By default, above 1 GB."""
    columns: dict[Name, Name] = Field(default_factory=dict)
    """For each name that a family reads, the table's column that holds it. In shards, `image`
    chooses among a sample's images."""
    root: Location | None = None
    """Where a table's image paths start. By default, beside the table."""
    limit: Count | None = None
    """Use only its first samples."""
    encoding: Annotated[str, AfterValidator(known_encoding)] | None = None
    """Of its caption files and its CSV files. By default, UTF-8."""
    layout: Layout = "auto"
    """Where a folder's captions are: in files, in its metadata, in folder names, or with pairs."""
    lines: Literal["whole", "first", "each"] = "whole"
    """A folder's caption file is one caption, has it on its first line, or has one on each."""
    ignore: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    """Patterns of the files in a folder to pass over, such as `drafts/*`."""
    allow_damaged: bool = False
    """Use what a cut-off shard holds before the cut, and pass over an empty one."""


class Source(HeldOutSource):
    weight: Positive | None = None
    """Its relative share of the samples. With no weights at all, sources mix by their size."""
    holdout: Decay = 0.0
    """The fraction of its samples that is used for validation, and never trained on."""
    mandatory: bool | Whole = False
    """Every step opens with one of its samples, or this many, beside those of its weight."""


class DataSection(Section):
    sources: Annotated[
        tuple[Annotated[Source, BeforeValidator(path_alone)], ...], Field(min_length=1)
    ]
    """Where the samples come from. A path alone stands for `{path: ...}`."""
    workers: Whole = 4
    """Loader processes per rank, at most the host's cores. With 0, the training process loads."""
    shuffle_shards: Count = 32
    """How many shards of a source have their samples shuffled together."""
    max_pixels: Count = 100_000_000
    """Larger images are skipped, without being decoded."""
    reduced_decoding: bool = True
    """Decode a JPEG at 1/2, 1/4 or 1/8 of its size, where that still leaves enough pixels."""
    encoder_cache_gib: NonNegative = 2.0
    """The most host memory in which a rank keeps the frozen encoders' outputs, when a small
    dataset is seen many times. With 0, they are computed at every visit."""
    max_skipped: Fraction = 0.1
    """The run stops if more than this share of the samples is skipped."""
    on_change: Literal["refuse", "restart"] = "refuse"
    """With `restart`, a run whose data has changed goes on from the start of the new data."""


class TrainSection(Section):
    steps: Count | None = None
    """The length of the run in steps."""
    epochs: Positive | None = None
    """The length of the run in passes over the data, instead of `steps`."""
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
    """The most tokens in one forward pass of one rank. A longer sample goes alone. `auto` is the
    most that fit."""
    micro_batch_tiles: Count | None = None
    """The most pictures, or tiles of them, in such a pass. A sample with more goes alone."""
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
    """The run stops after so many steps in a row whose loss or gradients are not finite."""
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


class OptimizerSection(Section):
    lr: NonNegative = 1e-4
    """AdamW's peak learning rate."""
    part_lr: dict[str, NonNegative] = Field(default_factory=dict)
    """Peak rates for named parts of the model. Zero freezes a part."""
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    """AdamW's moment decays."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """Applies to every trained parameter."""
    clip: NonNegative = 1.0
    """The largest global gradient norm. Zero turns clipping off."""

    def peak_lr(self, part: str) -> float:
        return self.part_lr.get(part, self.lr)


class ScheduleSection(Section):
    kind: Literal["constant", "cosine", "linear"] = "constant"
    """How the rate moves after the warm-up."""
    warmup_steps: Whole | None = None
    """The length of the linear warm-up."""
    warmup_ratio: Fraction | None = None
    """The warm-up as a fraction of the run, instead of `warmup_steps`."""
    start: Fraction = 0.0
    """The rate at which the warm-up starts, as a fraction of the peak."""
    floor: Fraction = 0.0
    """The rate at which `cosine` and `linear` end, as a fraction of the peak."""
    decay_ratio: Annotated[Fraction, Field(gt=0)] = 1.0
    """The fraction of the run after which they have reached that floor."""

    @model_validator(mode="after")
    def _warmup_is_given_once(self) -> Self:
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("set only one of schedule.warmup_steps and schedule.warmup_ratio.")
        return self


class EmaSection(Section):
    decay: Decay | None = None
    """The decay per update of the weights' moving average. With null, none is kept."""


class CheckpointSection(Section):
    every: Whole = 1000
    """Steps between checkpoints. One is always written at the end; with 0, only then."""
    every_epochs: Positive | None = None
    """Also save each time that so many more epochs have passed. It may be a fraction."""
    every_minutes: Positive | None = None
    """Also save when the last checkpoint is so old."""
    background: bool = True
    """Write while training goes on, from a copy in the host's memory."""
    keep: Count | None = None
    """How many of the latest checkpoints to keep, beside the best. By default, all."""


class LogSection(Section):
    every: Count = 10
    """Steps between logged lines."""
    peak_tflops: Positive | None = None
    """One device's peak rate, for MFU. By default it is looked up or measured."""
    wandb: WandbSection | None = None
    """Also log to Weights & Biases."""


class ValidationSection(Section):
    sources: tuple[Annotated[HeldOutSource, BeforeValidator(path_alone)], ...] = ()
    """Data to validate on, beside what `data.sources` hold out. Each has a source's keys, but for
    `weight`, `holdout` and `mandatory`."""
    every: Whole = 1000
    """Steps between validations. One is always made at the end; with 0, only then."""
    at_start: bool = False
    """Also validate the weights that the run starts from, as step 0."""
    weights: Literal["auto", "raw", "ema"] = "auto"
    """Which weights are validated. `auto` is the EMA if there is one."""
    metric: Name = "loss"
    """`loss` or a `loss/TERM`. Its lowest value makes the best checkpoint."""
    examples: Whole = 4
    """How many held-out questions the model answers, in families that write text."""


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
    """For families that read pictures: for each prompt a file, `builtin:scenes/N`,
    `builtin:modalities/N` or null."""
    seed: Whole = 0
    """Decides the noise of previews and of `ds-train sample`."""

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

    family: Name
    """A bundled family's name, or `module:attribute` for your own."""
    deepspeed: Name = "zero3"
    """A bundled ZeRO config's name, the path of a JSON file, or `auto` for the fastest bundled
    config that fits."""
    run: RunSection
    model: ModelSection = ModelSection()
    data: DataSection
    train: TrainSection
    optimizer: OptimizerSection = OptimizerSection()
    schedule: ScheduleSection = ScheduleSection()
    ema: EmaSection = EmaSection()
    checkpoint: CheckpointSection = CheckpointSection()
    log: LogSection = LogSection()
    validation: ValidationSection = ValidationSection()
    sample: SampleSection = SampleSection()
    lora: LoraSection | None = None
    """Train low-rank adapters, and freeze the model's own weights."""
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

    def columns_read(self) -> Collection[str] | None:
        """The names that a source's `columns` may fill. With None, any."""
        return None

    @model_validator(mode="after")
    def _mapped_columns_are_read(self) -> Self:
        known = self.columns_read()
        for source in (*self.data.sources, *self.validation.sources):
            for name in source.columns:
                if known is not None and name not in known:
                    raise ValueError(
                        f"the columns of {source.path} map a column to '{name}', which is never "
                        f"read. Write our name, then yours. {suggest(name, known)}"
                    )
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
                raise ValueError(f"{key}: '{part}' is frozen. Give it a rate, or leave it out.")
        if not any(self.optimizer.peak_lr(part) for part in self.parts):
            raise ValueError("every part is frozen. Set optimizer.lr above 0.")
        return self
