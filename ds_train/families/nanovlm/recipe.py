"""nanoVLM's recipe keys."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from ds_train.data import columns
from ds_train.recipe.schema import ModelSection, Recipe
from ds_train.recipe.text_schema import ChatSection, TextSampleSection
from ds_train.recipe.validation import Count, Location, Section, path_alone


class Tower(Section):
    scratch_sizes: ClassVar[Mapping[str, int]]

    path: Location | None = None
    """A pretrained model. With null, the sizes below are used."""
    width: Count | None = None
    layers: Count | None = None
    heads: Count | None = None
    mlp_width: Count | None = None

    def sizes(self) -> dict[str, int]:
        return dict(self.scratch_sizes) | self.model_dump(exclude={"path"}, exclude_none=True)

    @model_validator(mode="after")
    def _sizes_apply(self) -> Self:
        if self.path and (given := list(self.model_dump(exclude={"path"}, exclude_none=True))):
            raise ValueError(f"a pretrained model has its own {given[0]}. Remove it, or the path.")
        sizes = self.sizes()
        if sizes["width"] % (2 * sizes["heads"]) or sizes["heads"] % sizes.get("kv_heads", 1):
            raise ValueError(
                f"width ({sizes['width']}) must be an even multiple of heads ({sizes['heads']}), "
                "and heads a multiple of any kv_heads."
            )
        return self


class VisionTower(Tower):
    scratch_sizes: ClassVar[Mapping[str, int]] = {
        "width": 64,
        "layers": 2,
        "heads": 4,
        "mlp_width": 128,
        "patch_size": 8,
        "tile_size": 32,
    }

    patch_size: Count | None = None
    tile_size: Count | None = None


class LanguageTower(Tower):
    scratch_sizes: ClassVar[Mapping[str, int]] = {
        "width": 64,
        "layers": 2,
        "heads": 4,
        "kv_heads": 2,
        "mlp_width": 128,
    }

    kv_heads: Count | None = None


class NanoVlmModel(ModelSection):
    vision: Annotated[VisionTower, BeforeValidator(path_alone)] = VisionTower()
    language: Annotated[LanguageTower, BeforeValidator(path_alone)] = LanguageTower()
    pretrained: bool = True
    """With false, the towers' paths give their sizes and the tokenizer, but no weights."""
    pixel_shuffle: Count = 4
    """Patches along the side of the square that becomes one token."""
    tokenizer: Location | None = None
    """By default the language model's, or `builtin`, whose tokens are bytes."""


class ImagesSection(Section):
    max_side: Count | None = None
    """The longest side before tiling. By default a published model's own, or else one tile."""
    enlarge: bool | None = None
    """Whether smaller pictures are enlarged to it. By default a published model decides."""
    max_per_sample: Count = 4
    """A sample with more pictures is skipped."""


class NanoVlmRecipe(Recipe):
    parts: ClassVar[tuple[str, ...]] = ("vision", "projector", "language")

    model: NanoVlmModel = NanoVlmModel()
    images: ImagesSection = ImagesSection()
    chat: ChatSection = ChatSection()
    sample: TextSampleSection = TextSampleSection()

    def columns_read(self) -> Collection[str]:
        return columns.OF_CONVERSATIONS

    @classmethod
    def opens(cls, config: Mapping[str, Any]) -> bool:
        return "vit_hidden_dim" in config or config.get("model_type") in ("idefics3", "smolvlm")
