"""From an image's stored values to the 8-bit sRGB that a viewer shows."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _SIGNED = 258, 339, 2  # TIFF's tags, and one value


def as_viewed(stored: Image.Image) -> Image.Image:
    """In mode RGB, with transparency laid on white."""
    image = _in_8_bits(stored) if stored.mode == "F" or stored.mode.startswith("I") else stored
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha = image.getchannel("A")
    mode = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if (profile := stored.info.get("icc_profile")) and (transform := _to_srgb(profile, mode)):
        image = transform.apply(image.convert(mode))
    if alpha is None:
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
