"""LLaDA-o's own recipe keys: masked answers and their decoding."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ds_train.families.unified.recipe import AlignmentSection, UnifiedRecipe, UnifiedSample
from ds_train.families.unified.recipe.model import LladaOModel
from ds_train.recipe.validation import Count, Fraction, NonNegative, Section


class MaskedTextSection(Section):
    weight: NonNegative = 1.0
    """The weight of the text loss."""
    reduction: Literal["none", "token", "sample", "square"] = "square"
    """A token weighs one over its mask rate, times 1 (`token`), 1 / length (`sample`) or 1 /
    root of the length (`square`). With `none`, all weigh the same."""
    layout: Literal["plain", "sft", "ada_len", "ada_len_split"] = "plain"
    """How answers are padded, cut and shown to later turns."""
    fill: Count | None = None
    """First, end tokens pad each answer, with its start token, to a multiple of this. By default
    `sample.block_size`, so that the number of masks does not give a short answer's length away."""
    mask_last: bool = False
    """Always mask an answer's last token."""
    merge_segments: bool = False
    """In samples without latents, every token sees every other."""

    @model_validator(mode="after")
    def _merging_is_sound(self) -> Self:
        if self.merge_segments and self.layout == "sft":
            raise ValueError(
                "merge_segments would show each masked answer the clean copy that 'layout: sft' "
                "adds, and so its labels. Drop one."
            )
        if self.merge_segments and self.layout == "ada_len_split":
            raise ValueError("merge_segments would undo the cuts of ada_len_split. Drop one.")
        return self


class MaskingSection(Section):
    complementary: bool = False
    """Also train on each answer with the inverse mask, so that every token is scored once."""


class LladaOSample(UnifiedSample):
    max_tokens: Count = 1024
    """The longest answer."""
    length: Literal["adaptive", "fixed"] = "adaptive"
    """Whether blocks are added until one ends the answer, or all masks are there from the start."""
    block_size: Annotated[Count, Field(ge=2)] = 32
    """Masks per block."""
    threshold: Fraction | None = 0.95
    """Each denoising step commits the tokens that are this likely, and at least one."""
    block_steps: Count | None = None
    """With a null `threshold`: the steps over which a block's masks are spread evenly. By default,
    one for each."""

    @model_validator(mode="after")
    def _steps_apply(self) -> Self:
        if self.block_steps and self.threshold is not None:
            raise ValueError("block_steps needs 'threshold: null'.")
        return self


class LladaORecipe(UnifiedRecipe):
    published: ClassVar[Mapping[str, str]] = {"GSAI-ML/LLaDA-o": "model.init_from"}

    model: LladaOModel = LladaOModel()
    text: MaskedTextSection = MaskedTextSection()  # type: ignore[assignment]
    diffusion: MaskingSection = MaskingSection()
    alignment: AlignmentSection | None = None
    """REPA and REG."""
    sample: LladaOSample = LladaOSample()

    def alignment_settings(self) -> AlignmentSection | None:
        return self.alignment

    def completed(self, run: Mapping[str, Any] | None = None) -> Self:
        if self.text.fill:
            return self
        text = self.text.model_copy(update={"fill": self.sample.block_size})
        return self.model_copy(update={"text": text})

    @classmethod
    def opens(cls, config: Mapping[str, Any]) -> bool:
        return config.get("llm_config", {}).get("model_type") == "llada"

    @model_validator(mode="after")
    def _the_complement_stays_unseen(self) -> Self:
        text = self.text
        if self.diffusion.complementary and (text.merge_segments or text.layout == "ada_len_split"):
            raise ValueError(
                "diffusion.complementary needs an answer to be one segment of its own. Drop it, or "
                "text.merge_segments and 'text.layout: ada_len_split'."
            )
        return self

    @model_validator(mode="after")
    def _nothing_thinks(self) -> Self:
        sources = (*self.data.sources, *self.validation.sources)
        if self.sample.think or any(source.task == "think" for source in sources):
            raise ValueError("LLaDA-o has no think mode, as its image would see a masked plan.")
        return self

    @model_validator(mode="after")
    def _alignment_has_latents(self) -> Self:
        if self.alignment and not self.model.generation:
            raise ValueError("alignment would do nothing, as model.generation is off. Drop one.")
        return self
