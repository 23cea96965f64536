"""The prompts that a recipe lists, and image grids of what a model generates for them."""

import itertools
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from ds_train.data.records.images import decode_image, open_image
from ds_train.data.sources.builtin.scene_modalities import scene_files
from ds_train.data.sources.builtin.scenes import Scene
from ds_train.generation.prompts import Output, Prompt
from ds_train.recipe.schema import SampleSection

_MIN_TILE, _MARGIN, _CAPTION_LINES = 160, 8, 3
Captioned = tuple[str, Image.Image | str]


def image_grid(
    captions: Sequence[str], images: Sequence[Image.Image], headers: Sequence[str] = ()
) -> Image.Image:
    """A grid with each caption under its image. Small images are enlarged, without blurring.

    With `headers`, it has a column under each.
    """
    width, height = (max(sides) for sides in zip(*(p.size for p in images), strict=True))
    zoom = math.ceil(_MIN_TILE / width)
    width, height = width * zoom, height * zoom
    font_size = max(13, width // 40)
    line_length = int(width / (0.52 * font_size))
    wrapped = [textwrap.wrap(text, line_length, max_lines=_CAPTION_LINES) for text in captions]
    caption_height = max(map(len, wrapped)) * (font_size + 4)

    columns = min(len(images), max(math.ceil(math.sqrt(len(images))), 1100 // (width + _MARGIN)))
    rows = math.ceil(len(images) / (len(headers) or columns))
    columns = len(headers) or math.ceil(len(images) / rows)
    titles = [textwrap.wrap(text, line_length) for text in headers]
    start = _MARGIN + max(map(len, titles), default=0) * (font_size + 4)
    cell = width + _MARGIN, height + caption_height + 2 * _MARGIN
    grid = Image.new("RGB", (columns * cell[0] + _MARGIN, rows * cell[1] + start), "gainsboro")
    pen, font = ImageDraw.Draw(grid), ImageFont.load_default(font_size)
    for column, lines in enumerate(titles):
        pen.multiline_text(
            (_MARGIN + column * cell[0], _MARGIN / 2), "\n".join(lines), "black", font
        )
    for number, (lines, image) in enumerate(zip(wrapped, images, strict=True)):
        left, top = _MARGIN + number % columns * cell[0], start + number // columns * cell[1]
        own_zoom = min(width // image.width, height // image.height)
        size = image.width * own_zoom, image.height * own_zoom
        grid.paste(image.resize(size, Image.Resampling.NEAREST), (left, top))
        pen.multiline_text((left, top + height + 3), "\n".join(lines), "black", font)
    return grid


def parts_of(output: Output) -> Mapping[str, Image.Image | str]:
    return output if isinstance(output, Mapping) else {"": output}


def captioned(prompts: Sequence[Prompt], outputs: Sequence[Output]) -> list[Captioned]:
    """An image that was generated from another follows it."""
    shown: list[Captioned] = []
    for prompt, output in zip(prompts, outputs, strict=True):
        parts = parts_of(output)
        images = [part for part in parts.values() if isinstance(part, Image.Image)]
        if prompt.image and images:
            shown.append(("(given)", ImageOps.contain(prompt.image, images[0].size)))
        shown += [(": ".join(filter(None, [name, prompt.text])), p) for name, p in parts.items()]
    return shown


def save_grid(
    stem: Path, shown: Sequence[Captioned], headers: Sequence[str] = ()
) -> tuple[Image.Image | None, str]:
    """Writes the images as a grid to `stem`.png and the texts to `stem`.txt, and returns both."""
    images = [(caption, part) for caption, part in shown if isinstance(part, Image.Image)]
    text = "".join(f"{caption}\n{part}\n\n" for caption, part in shown if isinstance(part, str))
    stem.parent.mkdir(parents=True, exist_ok=True)
    grid = None
    if images:
        grid = image_grid(
            [caption for caption, _ in images], [image for _, image in images], headers
        )
        grid.save(stem.with_suffix(".png"))
    if text:
        stem.with_suffix(".txt").write_text(text, encoding="utf-8")
    return grid, text


def preview_prompts(settings: SampleSection, with_seeds: bool = True) -> list[Prompt]:
    key = "sample.images" if settings.images else "sample.prompts"
    seeds = itertools.count(settings.seed) if with_seeds else itertools.repeat(None)
    return [
        Prompt(text, prompt_image(image, key) if image else None, entry=entry, seed=seed)
        for (text, image, entry), seed in zip(settings.requests(), seeds, strict=False)
    ]


def prompt_image(location: str, key: str) -> Image.Image:
    builtin = re.fullmatch("builtin:(scenes|modalities)/([0-9]{1,9})", location)
    if builtin is None:
        return open_image(Path(location), key)
    if builtin[1] == "scenes":
        return Scene.numbered(int(builtin[2])).render()
    return decode_image(scene_files(int(builtin[2]))["rgb.bmp"])
