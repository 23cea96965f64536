"""A visit's flip and crop, and the mask that weighs an image's loss."""

import io
import math

import numpy as np
from PIL import Image

from ds_train.data.records import images
from ds_train.data.records.buckets import Size
from ds_train.data.records.reduced import LazyImage
from ds_train.data.samples import Sample, Use, Visit, generator_for
from ds_train.errors import SkipSample
from ds_train.recipe.data_schema import ALPHA, MASK

_ASPECT_TOLERANCE = 0.02  # a mask may have been made at another size


def is_flipped(visit: Visit) -> bool:
    return visit.settings.flip and generator_for(Use.FLIP, visit.entropy).random() < 0.5


def random_place(visit: Visit) -> images.Place:
    across, down = generator_for(Use.CROP, visit.entropy).random(2)
    return across, down


def image_of(sample: Sample, field: str, may_reduce: bool) -> LazyImage:
    """An alpha channel that is a mask hides nothing: the model still sees those pixels."""
    return LazyImage(sample.files[field], may_reduce, sample.visit.settings.mask == ALPHA)


def mask_field(visit: Visit, image_field: str, max_pixels: int) -> str | None:
    """From the index alone. None unless the source takes its masks from files."""
    if visit.settings.mask in (None, ALPHA):
        return None
    members = visit.members
    fields = (f for f in members if f.startswith(f"{MASK}.") and images.is_image(f))
    if (field := next(fields, None)) is None:
        raise SkipSample("it has no mask")
    mask, image = members[images.checked_image(field, members, max_pixels)], members[image_field]
    aspects = mask.width / mask.height, image.width / image.height
    if not math.isclose(*aspects, rel_tol=_ASPECT_TOLERANCE):
        raise SkipSample(
            f"its {mask.width}x{mask.height} mask does not fit its "
            f"{image.width}x{image.height} image"
        )
    return field


def read_mask(sample: Sample, image_field: str, max_pixels: int) -> Image.Image | None:
    """In mode L, and of the upright image's size. None where all pixels weigh the same."""
    visit = sample.visit
    if field := mask_field(visit, image_field, max_pixels):
        content, member = sample.files[field], visit.members[image_field]
        mask = images.decode_image(content, ignores_alpha=True).getchannel("R")
        if alpha := _alpha(content):
            mask = Image.composite(mask, Image.new("L", mask.size), alpha)
        mask = mask.resize((member.width, member.height), Image.Resampling.BILINEAR)
    elif visit.settings.mask and (alpha := _alpha(sample.files[image_field])):
        mask = alpha
    else:
        return None
    if np.asarray(mask).max() <= 1:  # as in a map of the labels 0 and 1
        raise SkipSample("its mask is black, where white marks what is to be learnt")
    return mask


def mask_weights(mask: Image.Image, size: Size) -> np.ndarray:
    """[height, width]: the mean of the mask over each latent, from 0 to 1."""
    return np.asarray(mask.convert("F").resize(size, Image.Resampling.BOX)) / np.float32(255)


def _alpha(content: bytes) -> Image.Image | None:
    with images.opened(io.BytesIO(content)) as stored:
        if not stored.has_transparency_data:
            return None
        return images.upright(stored.convert("RGBA").getchannel("A"), images.orientation_of(stored))
