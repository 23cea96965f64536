"""Lays out what a model generated beside its prompts."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from ds_train.family import Prompt

_MIN_TILE, _MARGIN, _CAPTION_LINES = 160, 8, 3


def contact_sheet(captions: Sequence[str], pictures: Sequence[Image.Image]) -> Image.Image:
    """A grid with each caption under its picture. Small pictures are enlarged, without blurring."""
    width, height = (max(sides) for sides in zip(*(p.size for p in pictures), strict=True))
    zoom = math.ceil(_MIN_TILE / width)
    width, height = width * zoom, height * zoom
    font_size = max(13, width // 40)
    line_length = int(width / (0.52 * font_size))
    wrapped = [textwrap.wrap(text, line_length, max_lines=_CAPTION_LINES) for text in captions]
    caption_height = max(map(len, wrapped)) * (font_size + 4)

    columns = min(
        len(pictures), max(math.ceil(math.sqrt(len(pictures))), 1100 // (width + _MARGIN))
    )
    rows = math.ceil(len(pictures) / columns)
    columns = math.ceil(len(pictures) / rows)
    cell = width + _MARGIN, height + caption_height + 2 * _MARGIN
    sheet = Image.new("RGB", (columns * cell[0] + _MARGIN, rows * cell[1] + _MARGIN), "gainsboro")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(font_size)
    for number, (lines, picture) in enumerate(zip(wrapped, pictures, strict=True)):
        left, top = _MARGIN + number % columns * cell[0], _MARGIN + number // columns * cell[1]
        size = picture.width * zoom, picture.height * zoom
        sheet.paste(picture.resize(size, Image.Resampling.NEAREST), (left, top))
        pen.multiline_text((left, top + height + 3), "\n".join(lines), "black", font)
    return sheet


def save_outputs(
    stem: Path, prompts: Sequence[Prompt], outputs: Sequence[Image.Image | str]
) -> tuple[Image.Image | None, str]:
    """Writes the pictures as a grid to `stem`.png and the texts to `stem`.txt, and returns both."""
    pairs = list(zip(prompts, outputs, strict=True))
    drawn = []
    for prompt, output in pairs:
        if isinstance(output, Image.Image):
            if prompt.image:
                drawn.append(
                    ("(the next one's input)", ImageOps.contain(prompt.image, output.size))
                )
            drawn.append((prompt.text, output))
    text = "".join(f"{ask.text}\n{output}\n\n" for ask, output in pairs if isinstance(output, str))
    stem.parent.mkdir(parents=True, exist_ok=True)
    sheet = None
    if drawn:
        sheet = contact_sheet([prompt for prompt, _ in drawn], [picture for _, picture in drawn])
        sheet.save(stem.with_suffix(".png"))
    if text:
        stem.with_suffix(".txt").write_text(text, encoding="utf-8")
    return sheet, text
