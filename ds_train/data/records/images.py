"""Measuring, decoding and cropping images."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from pillow_heif import register_heif_opener

from ds_train.data.records.buckets import Size
from ds_train.data.records.captions import IS_A_PAIR
from ds_train.data.records.columns import SIDES
from ds_train.data.records.parsing import Member
from ds_train.errors import SkipSample, UserError, first_line

# `data.max_pixels` is checked against the index before decoding, in place of Pillow's own limit.
Image.MAX_IMAGE_PIXELS = None
# Editors and generators keep their whole history in a PNG's text, far beyond Pillow's 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 2**28
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

Place = tuple[float, float] | None
"""Of a crop: across and down, each in [0, 1). None is the centre."""
EXTENSIONS = frozenset(
    {
        "jpg",
        "jpeg",
        "jfif",
        "png",
        "webp",
        "bmp",
        "gif",
        "tif",
        "tiff",
        "avif",
        "ppm",
        "heic",
        "heif",
    }
)
# Only these decoders see users' files, whatever a file claims to be.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")
_PNG_METADATA = re.compile(rb"eXIf|Raw profile type exif|XML:com\.adobe\.xmp")
_LONGEST_METADATA = 2**17
_OF_AN_EDIT = re.compile(
    r"(source|src|input|control|conditioning|before|target|tgt|edited|output|after)[._]"
)
_QUARTER_TURNS = (5, 6, 7, 8)
# By EXIF orientation. Pillow's exif_transpose also rewrites the other tags, and fails on odd ones.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_image(field: str) -> bool:
    return field.rpartition(".")[2].lower() in EXTENSIONS


def extension_of(content: bytes) -> str:
    """For an image that has no name. What is none is found out when it is measured."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            kind = str(image.format).lower()
    except Exception:  # decoders report damage with every kind of error
        return "png"
    return {"jpeg": "jpg", "mpo": "jpg", "heif": "heic"}.get(kind, kind)


def is_uncompressed(head: bytes) -> bool:
    """Whether a file that begins so may be a BMP, a TIFF or a PPM."""
    return bool(re.match(rb"BM|II\*|MM\0|P[1-6]\s", head))


def upright_size(file: IO[bytes]) -> Size:
    """The size that decoding gives, mostly from the header alone; (0, 0) if it is not an image."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.format == "PNG" and _ends_with_metadata(file):
                image.load()
            # The base class reads what is at hand, where PNG's own method always decodes.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            is_turned = orientation in _QUARTER_TURNS and image.format != "TIFF"  # turns itself
            return (image.height, image.width) if is_turned else image.size
    except UserError:  # the file is far away, and out of reach
        raise
    except Exception:  # decoders report damage with every kind of error
        return 0, 0


def _ends_with_metadata(file: IO[bytes]) -> bool:
    """A PNG may keep its EXIF after the pixels."""
    pixels, end = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(max(pixels, end - _LONGEST_METADATA))
    return bool(_PNG_METADATA.search(file.read()))


def main_image(members: Mapping[str, Member], max_pixels: int) -> str:
    """The field of a sample's one image: `jpg` rather than `mask.png`."""
    if not (fields := _candidates(members)):
        raise SkipSample(f"no image among its files ({', '.join(members)})")
    if len(fields) > 1:
        raise _several(fields)
    return checked_image(fields[0], members, max_pixels)


def all_images(members: Mapping[str, Member], max_pixels: int) -> list[str]:
    """The fields of a sample's images: `jpg` alone if it has one, or `0.jpg`, `1.jpg`..."""
    return [checked_image(f, members, max_pixels) for f in in_numeric_order(_candidates(members))]


def ranked_images(members: Mapping[str, Member]) -> list[str]:
    """The fields of a preference pair's chosen and rejected image, or none."""
    for names in (SIDES, ("good_image", "bad_image")):
        fields = [f for name in names for f in members if f.rpartition(".")[0] == name]
        if len(images := [*filter(is_image, fields)]) == len(names):
            return images
    return []


def _candidates(members: Mapping[str, Member]) -> list[str]:
    """Of preference data's `good_image` and `bad_image`, only the first is learned."""
    fields = [field for field in members if is_image(field)]
    if len(fields) == 1:
        return fields
    if any(field.startswith(SIDES) for field in ranked_images(members)):
        raise SkipSample(IS_A_PAIR)
    plain = [field for field in fields if "." not in field]
    if len(plain) > 1 or (plain and any(map(_OF_AN_EDIT.match, fields))):
        raise _several(fields)
    return plain or [field for field in fields if field.startswith("good_image.")] or fields


def _several(fields: list[str]) -> SkipSample:
    return SkipSample(
        f"it has several images ({', '.join(fields)}); name the one to use in the source's "
        "'columns', as its image"
    )


def in_numeric_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: [int(number) for number in re.findall("[0-9]+", name)])


def checked_image(field: str, members: Mapping[str, Member], max_pixels: int) -> str:
    width, height = members[field].width, members[field].height
    if not width * height:
        raise SkipSample(f"its .{field} file is not a readable image")
    if width * height > max_pixels:
        raise SkipSample(f"its {width}x{height} image is larger than data.max_pixels")
    return field


def decode_image(data: bytes, ignores_alpha: bool = False) -> Image.Image:
    """An upright sRGB image, with transparency laid on white."""
    with opened(io.BytesIO(data)) as stored:
        return upright_rgb(stored, ignores_alpha)


def upright_rgb(stored: Image.Image, ignores_alpha: bool = False) -> Image.Image:
    stored.load()
    return upright(as_viewed(stored, ignores_alpha), orientation_of(stored))


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Image.Image]:
    """Any error while it is open skips the sample."""
    try:
        yield Image.open(file, formats=_FORMATS)
    except Exception as error:  # decoders report damage with every kind of error
        raise SkipSample(f"its image cannot be decoded: {first_line(error)}") from None


def orientation_of(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in _TO_UPRIGHT else 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == 1 else image.transpose(_TO_UPRIGHT[orientation])


def turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in _QUARTER_TURNS else size


def open_image(path: Path, key: str) -> Image.Image:
    """An image that the user named under `key`."""
    try:
        return decode_image(path.read_bytes())
    except (OSError, SkipSample) as error:
        raise UserError(f"{key}: {path}: {error}") from None


def cover_and_crop(image: Image.Image, size: Size, place: Place = None) -> Image.Image:
    """Resizes an image to cover `size`, and cuts that out."""
    covering = covering_size(image.size, size)
    for half in _halvings(image.size, size):
        image = image.resize(half, Image.Resampling.BOX)
    left, top, right, bottom = box = crop_box(covering, size, place)
    if covering[0] * covering[1] > 16 * size[0] * size[1]:
        # A sliver would grow to gigabytes before being cut, so resize only the part that is kept.
        x, y = image.width / covering[0], image.height / covering[1]
        kept = (left * x, top * y, right * x, bottom * y)
        return image.resize(size, Image.Resampling.BICUBIC, box=kept)
    return image.resize(covering, Image.Resampling.BICUBIC).crop(box)


def covering_size(original: Size, size: Size) -> Size:
    width, height = [original, *_halvings(original, size)][-1]
    scale = max(size[0] / width, size[1] / height)
    return round(width * scale), round(height * scale)


def crop_box(covering: Size, size: Size, place: Place = None) -> tuple[int, int, int, int]:
    spare = covering[0] - size[0], covering[1] - size[1]
    left, top = (int(place[n] * (spare[n] + 1)) if place else spare[n] // 2 for n in (0, 1))
    return left, top, left + size[0], top + size[1]


def _halvings(original: Size, size: Size) -> Iterator[Size]:
    width, height = original
    while width >= 2 * size[0] and height >= 2 * size[1]:
        width, height = width // 2, height // 2
        yield width, height


_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _SIGNED = 258, 339, 2  # TIFF's tags, and one value


def as_viewed(stored: Image.Image, ignores_alpha: bool = False) -> Image.Image:
    """In mode RGB, with transparency laid on white."""
    image = _in_8_bits(stored) if stored.mode == "F" or stored.mode.startswith("I") else stored
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha = image.getchannel("A")
    mode = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if (profile := stored.info.get("icc_profile")) and (transform := _to_srgb(profile, mode)):
        image = transform.apply(image.convert(mode))
    if alpha is None or ignores_alpha:
        return image.convert("RGB")
    image = image.convert("RGBA")
    image.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Grey of more bits, which Pillow would clip to white."""
    values = np.asarray(image)
    if image.mode == "F":
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its floating-point pixels are not between 0 and 1")
        return Image.fromarray((values * 255).round().astype(np.uint8))
    tags = getattr(image, "tag_v2", {})  # Pillow brings every other format to 16 bits
    bits, is_signed = tags.get(_BITS_PER_SAMPLE, (16,))[0], _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    whole = values.clip(0) if is_signed else values.astype(np.uint32)
    grey = Image.fromarray((whole >> (bits - is_signed - 8)).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8)))
    return grey


@lru_cache(maxsize=64)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that a viewer would ignore, or that is sRGB but for rounding."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    count = 4096 * len(mode)
    probe = Image.frombytes(mode, (64, 64), np.random.default_rng(0).bytes(count))
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
