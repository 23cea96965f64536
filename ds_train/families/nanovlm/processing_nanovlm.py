"""nanoVLM's tiles and prompts, for transformers' Idefics3.

It is copied into exports, and runs where ds_train is not installed.
"""

import itertools
import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature, ProcessorMixin
from transformers.image_utils import load_image, make_flat_list_of_images

MARK, PLACEHOLDER, GLOBAL_VIEW = "<image>", "<|image|>", "<|global_image|>"


class NanoVlmProcessor(ProcessorMixin):
    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None = None,
        tile_size: int = 512,
        tile_tokens: int = 64,
        max_side: int = 2048,
        enlarge: bool = True,
        has_global_view: bool = True,
        **_: Any,
    ) -> None:
        self.tile_size, self.tile_tokens, self.max_side = tile_size, tile_tokens, max_side
        self.enlarge, self.has_global_view = enlarge, has_global_view
        super().__init__(tokenizer, chat_template=chat_template)

    def __call__(self, images: Any = None, text: Any = None, **options: Any) -> Any:
        """Each `<image>` in the texts takes the next image. It returns PyTorch tensors."""
        texts = [text] if isinstance(text, str) else list(text)
        loaded = [load_image(each) for each in make_flat_list_of_images(images)] if images else []
        if (marks := sum(each.count(MARK) for each in texts)) != len(loaded):
            raise ValueError(f"the texts have {marks} {MARK} for {len(loaded)} image(s)")
        remaining, prompts, tiles = iter(loaded), [], list[list[Image.Image]]()
        for each in texts:
            prompt, *pieces = each.split(MARK)
            tiles.append([])
            for number, piece in enumerate(pieces):
                words, own = self._tiled(next(remaining))
                prompt += (f"<image: {number}>" if len(pieces) > 1 else "") + words + piece
                tiles[-1] += own
            prompts.append(prompt)
        padding = options.get("padding", len(prompts) > 1)
        inputs = self.tokenizer(
            prompts, add_special_tokens=False, padding=padding, return_tensors="pt"
        )
        if loaded:  # [texts, tiles, 3, side, side], where the model drops tiles of zeros
            stacks = [np.array(own).reshape(-1, self.tile_size, self.tile_size, 3) for own in tiles]
            scaled = [
                torch.from_numpy(own).permute(0, 3, 1, 2).float() / 127.5 - 1 for own in stacks
            ]
            inputs["pixel_values"] = torch.nn.utils.rnn.pad_sequence(scaled, batch_first=True)
        return BatchFeature(dict(inputs))

    def _tiled(self, image: Image.Image) -> tuple[str, list[Image.Image]]:
        side, longest = self.tile_size, max(image.size)
        across = self.max_side // side
        across = across if self.enlarge else min(across, math.ceil(longest / side))
        columns, rows = (math.ceil(length * across / longest) for length in image.size)
        stretched = image.resize((columns * side, rows * side), Image.Resampling.BICUBIC)
        tiles = {}
        if self.has_global_view:
            tiles[GLOBAL_VIEW] = stretched.resize((side, side), Image.Resampling.BILINEAR)
        if columns * rows > 1 or not self.has_global_view:
            for y, x in itertools.product(range(rows), range(columns)):
                box = (x * side, y * side, (x + 1) * side, (y + 1) * side)
                tiles[f"<row_{y + 1}_col_{x + 1}>"] = stretched.crop(box)
        return "".join(name + PLACEHOLDER * self.tile_tokens for name in tiles), [*tiles.values()]
