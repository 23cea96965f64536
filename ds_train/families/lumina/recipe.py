"""Lumina's recipe keys, and the system prompts that the published model was trained with."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ds_train.data.records.buckets import Size, grids_within
from ds_train.data.records.captions import DEFAULT_FIELDS
from ds_train.data.records.columns import IMAGES
from ds_train.errors import suggest
from ds_train.families.lumina.architecture import (
    AUTO,
    PUBLISHED_KEYS,
    SIZES,
    Architecture,
    encoders_of,
)
from ds_train.recipe.data_schema import DataSection, ImageSource, TrainingSource
from ds_train.recipe.family_schema import ImageSize, Side, Solver, VaeSection
from ds_train.recipe.schema import ModelSection, Recipe, SampleSection, ValidationSection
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
    path_alone,
    validate,
)

_OPENING = "You are an assistant designed to generate "
SYSTEM_PROMPTS = {
    "align": _OPENING + "high-quality images with the highest degree of image-text alignment "
    "based on textual prompts.",
    "base": _OPENING + "high-quality images based on user prompts.",
    "real": _OPENING + "superior images with the superior degree of image-text alignment "
    "based on textual prompts or user prompts.",
    "aesthetics": _OPENING + "high-quality images with highest degree of aesthetics "
    "based on user prompts.",
    "4grid": _OPENING + "four high-quality images with highest degree of aesthetics "
    "arranged in 2x2 grids based on user prompts.",
}


def with_system_prompt(system_prompt: str, caption: str) -> str:
    """`system_prompt` is `none`, a name, or the sentence itself."""
    if system_prompt == "none":
        return caption
    return f"{SYSTEM_PROMPTS.get(system_prompt, system_prompt)} <Prompt Start> {caption}"


def training_text(system_prompt: str, field: str, caption: str) -> str:
    if system_prompt == "auto":
        system_prompt = "align" if field.endswith("super_high_quality_caption") else "base"
    return with_system_prompt(system_prompt, caption)


POOLING = 4  # the auxiliary loss averages latents over squares of this side
BUILTIN_TEXT_ENCODER = "builtin"


def _check_system_prompt(value: str) -> str:
    names = ["auto", "none", *SYSTEM_PROMPTS]
    if value not in names and " " not in value:
        raise ValueError(f"no system prompt is named '{value}'. {suggest(value, names)}")
    return value


SystemPrompt = Annotated[str, AfterValidator(_check_system_prompt)]


class LuminaModel(ModelSection):
    size: Literal["2B", "3B", "4B", "7B", "tiny"] = "2B"
    """A preset. Each size or norm key that is set changes one of its values."""
    width: Count | None = None
    """The size of a token's state."""
    layers: Count | None = None
    """Blocks over the text and the image together."""
    refiner_layers: Whole | None = None
    """Blocks before those, for the text and for the image each."""
    heads: Count | None = None
    """Attention heads."""
    kv_heads: Count | None = None
    """Key and value heads."""
    rope_dims: tuple[Count, Count, Count] | None = None
    """A head's channels for text position, row and column: even, and adding up to its size."""
    patch_size: Count | None = None
    """Latents, or pixels, along a side of a token."""
    ffn_multiple: Count | None = None
    """The feed-forward width is rounded up to a multiple of this."""
    ffn_multiplier: Positive | None = None
    """The feed-forward width before that, as a multiple of 4 x `width`."""
    qk_norm: bool | None = None
    """Normalise each head's queries and keys."""
    qk_norm_eps: Positive | None = None
    """The epsilon of those norms."""
    norm_eps: Positive | None = None
    """The epsilon of the other RMS norms."""

    def architecture(self) -> Architecture:
        given = self.model_dump(include={f.name for f in fields(Architecture)}, exclude_none=True)
        return replace(SIZES[self.size], **given)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        shape = self.architecture()
        if shape.width % shape.heads or shape.heads % shape.kv_heads:
            raise ValueError(
                f"heads ({shape.heads}) must divide width ({shape.width}), "
                f"and kv_heads ({shape.kv_heads}) must divide heads."
            )
        if sum(shape.rope_dims) != shape.head_dim or any(dim % 2 for dim in shape.rope_dims):
            raise ValueError(
                f"rope_dims {list(shape.rope_dims)} must be even numbers that add up to "
                f"width / heads ({shape.head_dim})."
            )
        return self


class TextEncoderSection(HubSection):
    path: Location = AUTO
    """A transformers model, a pipeline that has one, or `builtin` for hashed words, which need no
    download. `auto` is that of `model.init_from`, or else the released Lumina's."""
    revision: Name | None = None
    """A branch, tag or commit of that Hub name. By default, the latest when the run begins."""
    max_tokens: Count = 256
    """Longer texts are cut."""
    cache: Whole = 256
    """How many recent texts keep their features. With 0, a GPU encodes a micro-batch's at once."""
    trust_remote_code: bool = False
    """Allow the model's own code to run."""


class LuminaVae(VaeSection):
    path: Location = AUTO
    """A diffusers `AutoencoderKL`, a pipeline that has one, or FLUX's `ae.safetensors`. `auto` is
    that of `model.init_from`, with its sizes, or else the released Lumina's."""


class EncodersSection(Section):
    text: TextEncoderSection = TextEncoderSection()
    vae: LuminaVae | None = LuminaVae()
    """With null, the model works on pixels."""


class Resolution(Section):
    size: Side
    """Its buckets hold about `size` x `size` pixels."""
    share: Positive = 1.0
    """Its relative share of each batch."""
    shift: Positive | None = None
    """The time shift. By default it follows from the token count; 1 is no shift."""
    max_aspect: Annotated[float, Field(ge=1, le=64)] = 4.0
    """The most elongated bucket."""
    buckets: Annotated[tuple[ImageSize, ...], Field(min_length=1)] | None = None
    """Crop sizes to use in place of the computed ones."""


@also_reads(int)
def _size_alone(value: Any) -> Any:
    return {"size": value} if isinstance(value, str | int) else value


class LuminaSource(ImageSource):
    random_crop: bool = False
    """Cut the bucket out of the resized image at a random place, and not at its centre."""
    resolution: Side | None = None
    """The size of the one among `data.resolutions` at which it trains. By default, at all."""


class LuminaTrainingSource(LuminaSource, TrainingSource):
    pass


class LuminaValidation(ValidationSection):
    sources: tuple[Annotated[LuminaSource, BeforeValidator(path_alone)], ...] = ()


class LuminaData(DataSection):
    sources: Annotated[
        tuple[Annotated[LuminaTrainingSource, BeforeValidator(path_alone)], ...],
        Field(min_length=1),
    ]
    resolutions: Annotated[
        tuple[Annotated[Resolution, BeforeValidator(_size_alone)], ...], Field(min_length=1)
    ] = (Resolution(size=1024),)
    """Each use of an image trains it at one of these."""
    pooled_buckets: bool = False
    """Keep to the buckets that the pooled loss can use, even where it is off."""


class CaptionsSection(Section):
    fields: Annotated[tuple[Name, ...], Field(min_length=1)] = DEFAULT_FIELDS
    """Where to look for captions, in order: a file such as `txt`, or `json.KEY`."""
    system_prompt: SystemPrompt = "auto"
    """`auto`, `none`, a published prompt's name, or your own sentence."""
    dropout: Fraction = 0.1
    """How often the whole text is replaced by the empty one, which trains guidance."""


class FlowSection(Section):
    timesteps: Literal["uniform", "lognorm"] = "uniform"
    """How times are sampled before the shift. `lognorm` is the sigmoid of a standard normal."""
    uniform_range: tuple[Fraction, Fraction] = (0.0, 1.0)
    """The interval of `uniform`."""
    pooled_weight: NonNegative = 1.0
    """The weight of the loss on latents pooled 4 x 4. Zero turns it off."""
    pooled_shift: Literal["same", "own"] = "same"
    """Whether the pooled image shares the full one's shift, or has that of its own token count."""

    @model_validator(mode="after")
    def _range_applies(self) -> Self:
        if self.uniform_range[0] > self.uniform_range[1]:
            raise ValueError("uniform_range must run from low to high.")
        if self.timesteps != "uniform" and self.uniform_range != (0, 1):
            raise ValueError("uniform_range needs 'timesteps: uniform'.")
        return self


class LuminaSample(SampleSection):
    size: ImageSize | None = None
    """Width and height. By default, the squarest bucket of the largest resolution."""
    solver: Solver = "midpoint"
    """How the flow is integrated. `dpm` is second-order DPM-Solver++."""
    steps: Count = 17
    """Solver steps. The published 18 time points make 17."""
    shift: Positive = 6.0
    """The time shift of the steps."""
    guidance: NonNegative = 4.0
    """The classifier-free guidance scale. 1 turns it off."""
    guidance_until: Fraction = 1.0
    """Guidance applies before this time, where 0 is noise and 1 is the image."""
    guidance_norm: Literal["cap", "rows", "none"] = "cap"
    """`cap` limits the guided velocity's norm; `rows` matches it row by row, as diffusers does."""
    guidance_cap: Positive = 1.0
    """The limit of `cap`, as a multiple of the conditional velocity's norm."""
    negative_prompt: str = ""
    """What guidance steers away from."""
    system_prompt: SystemPrompt = "auto"
    """`auto` is `real` where training used `auto`, and otherwise the one used in training."""
    batch_size: Count = 4
    """Images generated at once."""
    batch_tokens: Count = 40_000
    """Fewer are, if their patches and captions, with those of guidance, would exceed this."""


class LuminaRecipe(Recipe):
    weighs_samples: ClassVar[bool] = True
    parts: ClassVar[tuple[str, ...]] = ("text", "image", "time", "blocks", "output")

    model: LuminaModel = LuminaModel()
    encoders: EncodersSection = EncodersSection()
    data: LuminaData
    captions: CaptionsSection = CaptionsSection()
    flow: FlowSection = FlowSection()
    validation: LuminaValidation = LuminaValidation()
    sample: LuminaSample = LuminaSample()

    @property
    def latent_channels(self) -> int:
        return self.encoders.vae.channels if self.encoders.vae else 3

    @property
    def patch_pixels(self) -> int:
        """The side of the square of pixels that one token stands for."""
        stride = self.encoders.vae.stride if self.encoders.vae else 1
        return stride * self.model.architecture().patch_size

    @property
    def has_pooled_buckets(self) -> bool:
        return bool(self.flow.pooled_weight) or self.data.pooled_buckets

    @classmethod
    def opens(cls, config: Mapping[str, Any]) -> bool:
        kind = config.get("transformer", config).get("_class_name")
        return "model_args" in config or kind == "Lumina2Transformer2DModel"

    @classmethod
    def values_of_published(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        layout = "upstream" if config.get("model_args") else "diffusers"
        sizes = config.get("model_args") or config.get("transformer", config)
        return {
            "model": {ours: sizes.get(theirs) for ours, theirs in PUBLISHED_KEYS[layout].items()},
            "encoders": {"vae": {"channels": sizes.get("in_channels", VaeSection().channels)}},
        }

    def completed(self, run: Mapping[str, Any] | None = None) -> Self:
        text, vae = self.encoders.text, self.encoders.vae
        if AUTO not in (text.path, vae and vae.path):
            return self
        is_ours = run and run["family"] == self.family
        own = run["encoders"] if run and is_ours else encoders_of(self.model.init_from)
        stated = self.model_dump(exclude_unset=True)
        encoders = stated.setdefault("encoders", {})
        if text.path == AUTO:
            encoders["text"] = encoders.get("text", {}) | {"path": own["text"]["path"]}
        if vae and vae.path == AUTO:
            sizes = vae.model_dump(exclude_unset=True, exclude={"path"})
            encoders["vae"] = own["vae"] and own["vae"] | sizes
        return validate(type(self), stated, lambda _: "with the encoders of model.init_from")

    def sampling_system_prompt(self) -> str:
        choices = (self.sample.system_prompt, self.captions.system_prompt, "real")
        return next(choice for choice in choices if choice != "auto")

    def sampling_texts(self, prompts: Sequence[str]) -> tuple[list[str], str]:
        """The prompts as the encoder gets them, and the text that guidance steers away from."""
        system_prompt, negative = self.sampling_system_prompt(), self.sample.negative_prompt
        return (
            [with_system_prompt(system_prompt, prompt) for prompt in prompts],
            negative and with_system_prompt(system_prompt, negative),
        )

    def columns_read(self) -> Collection[str]:
        keys = [f.removeprefix("json.") for f in self.captions.fields if f.startswith("json.")]
        return [*IMAGES, *keys]

    def buckets(self, resolution: Resolution) -> tuple[Size, ...]:
        if resolution.buckets is not None:
            return resolution.buckets
        cell, patch = self.patch_pixels, self.model.architecture().patch_size

        def pools_into_whole_patches(side: int) -> bool:
            return side >= POOLING and side * patch // POOLING % patch == 0

        return tuple(
            (columns * cell, rows * cell)
            for columns, rows in grids_within((resolution.size // cell) ** 2, resolution.max_aspect)
            if not self.has_pooled_buckets or all(map(pools_into_whole_patches, (columns, rows)))
        )

    def sample_size(self) -> Size:
        buckets = self.buckets(max(self.data.resolutions, key=lambda resolution: resolution.size))
        return self.sample.size or max(buckets, key=lambda size: (min(size) / max(size), size))

    @model_validator(mode="after")
    def _resolutions_of_sources_exist(self) -> Self:
        sizes = [resolution.size for resolution in self.data.resolutions]
        for source in (*self.data.sources, *self.validation.sources):
            if source.resolution not in (None, *sizes):
                raise ValueError(
                    f"{source.path} has the resolution {source.resolution}. Add that to "
                    "data.resolutions."
                )
        return self

    @model_validator(mode="after")
    def _sizes_are_whole_patches(self) -> Self:
        cell = self.patch_pixels
        sizes: dict[str, tuple[int, ...]] = {"sample.size": self.sample.size or ()}
        for number, resolution in enumerate(self.data.resolutions):
            key = f"data.resolutions.{number}"
            sides = [side for bucket in resolution.buckets or () for side in bucket]
            sizes[key] = tuple(sides or [resolution.size])
        for key, sides_of_key in sizes.items():
            for side in sides_of_key:
                if side % cell:
                    raise ValueError(f"{key}: {side} is not a multiple of a patch's {cell} pixels.")
        for number, resolution in enumerate(self.data.resolutions):
            shortest = min(map(min, self.buckets(resolution)), default=0)
            if not shortest and self.data.pooled_buckets:
                raise ValueError(
                    f"data.resolutions.{number}: no bucket is as small as that. Raise the size, or "
                    "set data.pooled_buckets=false."
                )
            if self.flow.pooled_weight and shortest < POOLING * cell:
                raise ValueError(
                    f"data.resolutions.{number}: the pooled loss needs buckets with sides of at "
                    f"least {POOLING * cell} pixels. Raise the size, or set flow.pooled_weight=0."
                )
        return self
