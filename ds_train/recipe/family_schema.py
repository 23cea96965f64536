"""Recipe sections that several families use: the VAE, chat, text sampling and towers."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ds_train.recipe.schema import SampleSection
from ds_train.recipe.validation import (
    Count,
    Fraction,
    HubSection,
    Location,
    Name,
    NonNegative,
    Section,
    Whole,
    also_reads,
)

FLUX = "black-forest-labs/FLUX.1-dev"
BUILTIN_TOKENIZER = "builtin"
Rating = Literal["relevance", "image_correspondence", "visual_dependency", "formatting"]


@also_reads(str)
def _read_size(value: Any) -> Any:
    if isinstance(value, str | int):
        sides = re.fullmatch(r"(\d+)(?:\s*[xX]\s*(\d+))?", str(value))
        if sides is None:
            raise ValueError(f"write a size as 1024, 1344x768 or [1344, 768], not '{value}'.")
        return sides[1], sides[2] or sides[1]
    return value


Side = Annotated[Count, Field(le=8192)]
ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_read_size)]
Solver = Literal["euler", "midpoint", "rk4", "dpm"]


class VaeSection(HubSection):
    path: Location = FLUX
    """A diffusers `AutoencoderKL`, a pipeline that has one, or FLUX's `ae.safetensors`."""
    revision: Name | None = None
    """A branch, tag or commit of that Hub name. By default, the latest when the run begins."""
    subfolder: str = "vae"
    """Where in `path` it lies, unless `path` is itself the model's folder."""
    channels: Count = 16
    """Its latent channels."""
    stride: Count = 8
    """Pixels per latent, along a side."""


class ChatSection(Section):
    max_tokens: Count = 4096
    """The longest sample or prompt."""
    too_long: Literal["skip", "cut"] = "skip"
    """What happens to a sample above `max_tokens`."""
    question: str = "Describe the image."
    """What is asked of an image that has only a caption or an answer."""
    min_ratings: dict[Rating, float] = Field(default_factory=dict)
    """Drops turns that are rated lower in the record's `NAME_ratings`. A missing rating passes."""


class TextSampleSection(SampleSection):
    max_tokens: Count = 128
    """The longest answer."""
    temperature: NonNegative = 0.0
    """With 0, the likeliest token is taken."""
    top_k: Count | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """After `temperature` and `top_k`, sample among the fewest tokens that together have this
    probability."""


class BlockSampleSection(TextSampleSection):
    steps: Count | None = None
    """The most denoising steps for one block. By default, as many as it has tokens."""
    threshold: Fraction = 0.95
    """Each step commits every token that is likelier than this, and at least its even share."""
    editing_threshold: Annotated[Fraction, Field(gt=0)] | None = None
    """For a model that has learned to edit: each step also replaces a written token where another
    is likelier than this."""
    max_post_steps: Whole = 16
    """A block whose masks are gone in fewer than `steps` gets one more step, and up to so many
    others while it is edited."""


class Tower(HubSection):
    scratch_sizes: ClassVar[Mapping[str, int]]

    path: Location | None = None
    """A pretrained model. A path alone stands for the section. Without one, the sizes apply."""
    revision: Name | None = None
    """A branch, tag or commit of that Hub name. By default, the latest when the run begins."""
    width: Count | None = None
    """The size of a token's state."""
    layers: Count | None = None
    """Its blocks."""
    heads: Count | None = None
    """Its attention heads."""
    mlp_width: Count | None = None
    """The hidden size of its MLPs."""

    def sizes(self) -> dict[str, int]:
        return dict(self.scratch_sizes) | self._given_sizes()

    def _given_sizes(self) -> dict[str, int]:
        return self.model_dump(include=set(self.scratch_sizes), exclude_none=True)

    @model_validator(mode="after")
    def _sizes_apply(self) -> Self:
        if self.path and (given := list(self._given_sizes())):
            raise ValueError(f"a pretrained model has its own {given[0]}. Remove it, or the path.")
        sizes = self.sizes()
        if sizes["width"] % (2 * sizes["heads"]) or sizes["heads"] % sizes.get("kv_heads", 1):
            raise ValueError(
                f"width ({sizes['width']}) must be an even multiple of heads ({sizes['heads']}), "
                "and heads a multiple of any kv_heads."
            )
        return self
