"""An object for each of a recipe's modalities, of the class that its format names."""

from ds_train.families.unified.modus.modalities.base import Modality
from ds_train.families.unified.modus.modalities.boxes import CategoryBoxes, Detections, Grounding
from ds_train.families.unified.modus.modalities.masks import MaskModality
from ds_train.families.unified.modus.modalities.plain import (
    Answer,
    CodeModality,
    ImageModality,
    TextModality,
)
from ds_train.families.unified.modus.modalities.vocabulary import ModusVocabulary
from ds_train.families.unified.modus.recipe import ModusRecipe
from ds_train.families.unified.modus.recipe.registry import DETECT, TEXT, Format

_BY_FORMAT: dict[Format, type[Modality]] = {
    "text": TextModality,
    "picture": ImageModality,
    "masks": MaskModality,
    "codes": CodeModality,
    "grounding": Grounding,
    "detections": Detections,
}
_BY_NAME: dict[str, type[Modality]] = {TEXT: Answer, DETECT: CategoryBoxes}


def modalities_of(recipe: ModusRecipe, vocabulary: ModusVocabulary) -> dict[str, Modality]:
    return {
        name: _BY_NAME.get(name, _BY_FORMAT[slot.modality.layout])(
            slot, vocabulary, recipe.data.max_pixels
        )
        for name, slot in recipe.slots().items()
    }
