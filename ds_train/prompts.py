"""The prompts that a recipe's `sample` section lists."""

from pathlib import Path

from ds_train.data.images import open_picture
from ds_train.family import Prompt
from ds_train.recipe.schema import SampleSection


def preview_prompts(settings: SampleSection) -> list[Prompt]:
    files = settings.images or [None] * len(settings.prompts)
    return [
        Prompt(text, open_picture(Path(file), "sample.images") if file else None)
        for text, file in zip(settings.prompts, files, strict=True)
    ]
