"""A nanoVLM sample on the page of `ds-train check`, with its images' tiles put together again."""

import re

import numpy as np
from PIL import Image, ImageDraw

from ds_train.families.nanovlm.data import BatchMaker, Example
from ds_train.families.preview import token_runs
from ds_train.family import Shown

Grid = dict[tuple[int, int], np.ndarray]  # tiles by row and column, counted from 1
_PLACE = re.compile(r"<row_(\d+)_col_(\d+)>")


def show_example(batches: BatchMaker, example: Example) -> list[Shown]:
    """The markers between the tiles of one grid are left out: the grid shows what they say."""
    (ids, supervised), tokenizer, size = example.tokens, batches.chat.tokenizer, batches.tile_tokens
    starts = np.flatnonzero(ids == batches.placeholder_id)[::size]
    parts: list[Shown | Grid] = []
    done = 0
    for start, tile in zip(starts, example.tiles, strict=True):
        marker = _PLACE.fullmatch(tokenizer.decode(ids[done:start][-1:].tolist()))
        place = (int(marker[1]), int(marker[2])) if marker else (1, 1)
        if place != (1, 1) and parts and isinstance(grid := parts[-1], dict):
            grid[place] = tile
        else:
            parts += [
                *token_runs(tokenizer, ids[done:start], supervised[done:start]),
                {place: tile},
            ]
        done = start + size
    parts += token_runs(tokenizer, ids[done:], supervised[done:])
    return [_mosaic(part, size) if isinstance(part, dict) else part for part in parts]


def _mosaic(grid: Grid, tile_tokens: int) -> Shown:
    (rows, columns), side = max(grid), len(grid[max(grid)])
    image = Image.new("RGB", (columns * side, rows * side))
    for (row, column), tile in grid.items():
        left, top = (column - 1) * side, (row - 1) * side
        image.paste(Image.fromarray(tile), (left, top))
        if len(grid) > 1:
            box, width = (left, top, left + side - 1, top + side - 1), max(image.size) // 300 + 1
            ImageDraw.Draw(image).rectangle(box, outline="royalblue", width=width)
    return Shown(image, note=f"{len(grid)} tile(s) of {tile_tokens} tokens")
