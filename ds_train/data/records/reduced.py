"""Decoding a JPEG at a half, a quarter or an eighth of its size, where that leaves enough pixels.

The decoder then drops the fine frequencies before they become pixels, and little is left to resize.
"""

import io
import re
import struct
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from ds_train.data.records import images
from ds_train.data.records.buckets import Size
from ds_train.data.records.images import as_viewed

_JPEG_START = b"\xff\xd8"
_LOSSLESS_FRAME = re.compile(rb"\xff[\xc3\xc7\xcb\xcf](?=...(....))", re.DOTALL)  # height and width


class _Jpeg(NamedTuple):
    stored_size: Size
    orientation: int


class LazyImage:
    """Stands in for the upright image, which it decodes once it knows the size that is wanted."""

    def __init__(self, content: bytes, may_reduce: bool, ignores_alpha: bool = False) -> None:
        self.content, self.may_reduce, self.ignores_alpha = content, may_reduce, ignores_alpha

    @property
    def size(self) -> Size:
        return images.turned(*self._jpeg) if self._jpeg else self._whole.size

    def factor_for(self, size: Size) -> int:
        """How many times smaller it is decoded for `size`. Neither side falls below that."""
        if not self._jpeg:
            return 1
        room = min(own // wanted for own, wanted in zip(self.size, size, strict=True))
        return next(factor for factor in (8, 4, 2, 1) if factor <= max(room, 1))

    def resize(self, size: Size, how: Image.Resampling) -> Image.Image:
        if not self._jpeg or (factor := self.factor_for(size)) == 1:
            return self._whole.resize(size, how)
        (width, height), orientation = self._jpeg
        with images.opened(io.BytesIO(self.content)) as image:
            image.draft(None, (width // factor, height // factor))
            reduced = as_viewed(image)
        # A side that the factor does not divide ends in a pixel which it fills only in part.
        filled = width / factor, height / factor
        resized = _resized(reduced, filled, images.turned(size, orientation), how)
        return images.upright(resized, orientation)

    def cover_and_crop(self, size: Size, place: images.Place = None) -> Image.Image:
        """The same region as `images.cover_and_crop` cuts from the whole image."""
        covering = images.covering_size(self.size, size)
        if self.factor_for(covering) == 1:
            return images.cover_and_crop(self._whole, size, place)
        resized = self.resize(covering, Image.Resampling.BICUBIC)
        return resized.crop(images.crop_box(covering, size, place))

    @cached_property
    def _whole(self) -> Image.Image:
        return images.decode_image(self.content, self.ignores_alpha)

    @cached_property
    def _jpeg(self) -> _Jpeg | None:
        """None unless it may be reduced."""
        if not (self.may_reduce and self.content.startswith(_JPEG_START)):
            return None
        with images.opened(file := io.BytesIO(self.content)) as image:
            header = self.content[: file.tell()]
            # A lossless JPEG holds no frequencies. Pillow offers to reduce it, and then fails.
            if struct.pack(">HH", image.height, image.width) in _LOSSLESS_FRAME.findall(header):
                return None
            return _Jpeg(image.size, images.orientation_of(image))


Resizable = Image.Image | LazyImage


def _resized(
    image: Image.Image, filled: tuple[float, float], size: Size, how: Image.Resampling
) -> Image.Image:
    """The top left of `image`, as far as `filled`."""
    if how != Image.Resampling.BICUBIC:
        return image.resize(size, how, box=(0, 0, *filled))
    # PyTorch has Pillow's filter in vector instructions. It rounds the scaled sides down.
    scales = [(size[side] + 1e-6) / filled[side] for side in (1, 0)]
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)  # [1, 3, height, width]
    pixels = functional.interpolate(pixels, scale_factor=scales, mode="bicubic", antialias=True)
    return Image.fromarray(pixels[0, :, : size[1], : size[0]].permute(1, 2, 0).numpy())
