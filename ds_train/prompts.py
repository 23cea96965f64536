"""The prompts that a recipe's `sample` section lists."""

import re
from pathlib import Path

from PIL.Image import Image

from ds_train.data.records.images import decode_image, open_picture
from ds_train.data.sources.builtin.scene_modalities import scene_files
from ds_train.data.sources.builtin.scenes import Scene
from ds_train.family import Prompt
from ds_train.recipe.schema import SampleSection


def preview_prompts(settings: SampleSection) -> list[Prompt]:
    key = "sample.images" if settings.images else "sample.prompts"
    return [
        Prompt(text, prompt_picture(image, key) if image else None, entry=entry)
        for text, image, entry in settings.requests()
    ]


def prompt_picture(location: str, key: str) -> Image:
    builtin = re.fullmatch("builtin:(scenes|modalities)/([0-9]{1,9})", location)
    if builtin is None:
        return open_picture(Path(location), key)
    if builtin[1] == "scenes":
        return Scene.numbered(int(builtin[2])).picture()
    return decode_image(scene_files(int(builtin[2]))["rgb.bmp"])
