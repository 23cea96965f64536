"""The sections that a recipe of any family may add: LoRA, export, evaluation and inspection."""

import math
import os
import re
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ds_train.errors import suggest
from ds_train.recipe.validation import (
    Count,
    Decay,
    HubSection,
    Location,
    Name,
    NonNegative,
    Positive,
    Section,
    Whole,
    also_reads,
    one_of,
)

ExportFormat = Literal["upstream", "diffusers", "transformers", "comfyui"]
COMFYUI = "comfyui"  # the format that is one file
Quantization = Literal["int8", "nf4"]
ExportType = Literal["fp32", "bf16", "fp16"]
PLACEHOLDERS = ("checkpoint", "step", "results", "run")
PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z_]+)\}")  # ${name} is left to the command


Rank = Annotated[Count, Field(le=4096)]


def is_named(layer: str, pattern: str) -> bool:
    return fnmatchcase(layer, pattern) or fnmatchcase(layer, f"*.{pattern}")


Objective = Literal["text", "flow"]
_BETAS: dict[Objective, float] = {"text": 0.1, "flow": 2500.0}


class PreferenceSection(Section):
    beta: Annotated[
        Positive | dict[Objective, Positive], one_of("a number above 0, or one for text and flow")
    ] = _BETAS
    """How closely the model is held to the one that it starts from. Images need far more than
    text, as their error is a mean. One number applies to both."""
    supervised_weight: NonNegative = 0.0
    """The weight of the family's usual loss on the chosen samples."""

    def beta_of(self, objective: Objective) -> float:
        return (_BETAS | self.beta)[objective] if isinstance(self.beta, dict) else self.beta


class LoraSection(HubSection):
    hub_keys: ClassVar[tuple[str, ...]] = ("init_from",)

    rank: Rank = 16
    """The rank of each adapter."""
    alpha: Positive | None = None
    """An adapter's output is scaled by `alpha / rank`. By default it equals the rank."""
    targets: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    """Linear layers, each by the end of its name or a pattern. By default, all in the blocks."""
    ranks: dict[Name, Rank] = Field(default_factory=dict)
    """Other ranks for some layers, named as in `targets`. They keep the scale of the rest."""
    dropout: Decay = 0.0
    """How often a sample does without each rank of an adapter in the blocks."""
    dora: bool = False
    """DoRA: also learn the length of each row of an adapted weight."""
    rslora: bool = False
    """rsLoRA: scale by `alpha` over the root of the rank."""
    quantize: Quantization | None = None
    """Hold the frozen weights of the blocks in 8 bits, or in 4 as QLoRA does."""
    init_from: Location | None = None
    """An adapter to go on training: a file or folder of peft, diffusers, kohya or ComfyUI, a Hub
    name, or a run. Its layers keep their ranks, and take the place of the default `targets`."""
    revision: Name | None = None
    """A branch, tag or commit of that Hub name. By default, the latest when the run begins."""
    full_parts: tuple[Name, ...] = ()
    """Parts of the model that are trained whole, without adapters."""
    allow_random_base: bool = False
    """Train even if frozen tensors keep their random initial values, as a test may."""

    def continues(self, other: "LoraSection | None") -> bool:
        """Whether these are the same adapters."""
        shape = {"rank", "alpha", "targets", "ranks", "dora", "rslora", "full_parts"}
        return other is not None and self.model_dump(include=shape) == other.model_dump(
            include=shape
        )

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / (math.sqrt(self.rank) if self.rslora else self.rank)

    def rank_of(self, layer: str) -> int:
        return next((n for name, n in self.ranks.items() if is_named(layer, name)), self.rank)


class ExportSection(Section):
    format: ExportFormat = "upstream"
    """The published code's layout, or that of a library, or one file for ComfyUI."""
    ema: bool | None = None
    """Whether to write the EMA or the raw weights. By default, the EMA if there is one."""
    adapter: bool = False
    """Write a LoRA run's adapters alone, instead of merging them."""
    dtype: ExportType = "fp32"
    """The type of the written weights."""
    push: Annotated[str, Field(pattern=r"^\w[\w.-]*/[\w.-]+$")] | None = None
    """A repository on the Hugging Face Hub to upload to, as `owner/name`."""
    public: bool = False
    """Make a new repository public, and allow a push to one that is."""


class FinalExportSection(ExportSection):
    checkpoint: Literal["best", "last"] = "best"
    """`best` is the best in validation, and without validation the last."""


@also_reads(dict[str, None])
def _unquoted_placeholder(word: Any) -> Any:
    """YAML reads a bare {step} as a mapping."""
    is_bare = isinstance(word, dict) and list(word.values()) == [None]
    return f"{{{next(iter(word))}}}" if is_bare else word


class EvaluationSection(Section):
    command: Annotated[
        tuple[Annotated[str, BeforeValidator(_unquoted_placeholder)], ...], Field(min_length=1)
    ]
    """A program and its arguments, with `{checkpoint}`, `{step}`, `{results}` and `{run}`."""
    every: Count | None = None
    """Steps between evaluations, each of which saves a checkpoint. The last step is evaluated too.
    By default, every checkpoint is, but for the timed ones that `checkpoint.keep_timed` removes."""
    at_once: Count = 4
    """The most commands that run at the same time. Later checkpoints wait their turn."""
    wait_minutes: NonNegative = 30
    """How long a finished run waits for the commands that have not ended."""

    def filled(self, **values: object) -> list[str]:
        """The command, with those placeholders filled that `values` has."""
        words = [os.path.expanduser(word) for word in self.command]  # noqa: PTH111 (keeps ./)
        return [PLACEHOLDER.sub(lambda m: str(values.get(m[1], m[0])), word) for word in words]

    @model_validator(mode="after")
    def _placeholders_exist(self) -> Self:
        for name in (name for word in self.command for name in PLACEHOLDER.findall(word)):
            if name not in PLACEHOLDERS:
                raise ValueError(f"command: there is no {{{name}}}. {suggest(name, PLACEHOLDERS)}")
        return self


class ProfileSection(Section):
    start: Count = 3
    """The first step in the trace, counted from the start of the run."""
    steps: Annotated[Count, Field(le=100)] = 2
    """How many steps it holds."""
    ranks: Annotated[tuple[Whole, ...], Field(min_length=1)] = (0,)
    """Each of these writes a trace."""
    details: bool = False
    """Also record shapes, allocations and Python's stacks, which slows the steps."""


class WandbSection(Section):
    project: Name
    """The Weights & Biases project."""
    entity: Name | None = None
    """Its team or user. By default, that of your login."""
    name: Name | None = None
    """The run's name there. By default, the run folder's."""
    offline: bool = False
    """Write to the run folder only, for `wandb sync` to upload later."""
