"""The prompts that a recipe's `sample` section lists."""

import re
from pathlib import Path

from PIL.Image import Image

from ds_train.data.images import open_picture
from ds_train.data.scenes import Scene
from ds_train.family import Prompt
from ds_train.recipe.schema import SampleSection


def preview_prompts(settings: SampleSection) -> list[Prompt]:
    return [
        Prompt(text, prompt_picture(image, "sample.images") if image else None, task=task)
        for text, image, task in settings.requests()
    ]


def prompt_picture(location: str, key: str) -> Image:
    if scene := re.fullmatch("builtin:scenes/([0-9]{1,9})", location):
        return Scene.numbered(int(scene[1])).picture()
    return open_picture(Path(location), key)
