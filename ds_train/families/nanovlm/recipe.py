"""nanoVLM's recipe keys."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from ds_train.data.records import columns
from ds_train.recipe.family_schema import ChatSection, TextSampleSection, Tower
from ds_train.recipe.schema import ModelSection, Recipe
from ds_train.recipe.validation import Count, Location, Section, path_alone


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
    """Pixels along a side of a patch."""
    tile_size: Count | None = None
    """Pixels along a side of a tile."""


class LanguageTower(Tower):
    scratch_sizes: ClassVar[Mapping[str, int]] = {
        "width": 64,
        "layers": 2,
        "heads": 4,
        "kv_heads": 2,
        "mlp_width": 128,
    }

    kv_heads: Count | None = None
    """Its key and value heads."""


class NanoVlmModel(ModelSection):
    hub_keys: ClassVar[tuple[str, ...]] = ("init_from", "tokenizer")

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
    """The longest side before tiling, in whole tiles. By default a published model's own, or else
    one tile."""
    enlarge: bool | None = None
    """Whether smaller images are enlarged to it. By default only if a published model does."""
    max_per_sample: Count = 4
    """A sample with more images is skipped."""


class NanoVlmRecipe(Recipe):
    weighs_samples: ClassVar[bool] = True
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
