"""Images look as they do in a viewer."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from ds_train.data.records.images import decode_image, upright_size
from tests.helpers import image_bytes, visits_of, write_files

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def linear_profile():
    """sRGB's primaries with a gamma of 1, under which 55 is sRGB's 128."""
    profile = bytearray(SRGB)
    for at in range(132, 132 + 12 * int.from_bytes(profile[128:132]), 12):
        tag, start, _ = struct.unpack_from(">4sII", profile, at)
        if tag.endswith(b"TRC"):
            profile[start : start + 16] = b"para" + bytes(8) + (0x10000).to_bytes(4)
    return bytes(profile)


def shown(content):
    return decode_image(content).getpixel((2, 2))


def saved(values, format):
    Image.fromarray(values).save(file := io.BytesIO(), format)
    return file.getvalue()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_an_icc_profile_is_applied(format):
    content = image_bytes((16, 16), format, (55, 55, 55), icc_profile=linear_profile())
    assert shown(content) == pytest.approx((128, 128, 128), abs=2)


def test_it_is_applied_before_transparency_is_laid_on_white():
    content = image_bytes(color=(55, 55, 55, 128), mode="RGBA", icc_profile=linear_profile())
    assert shown(content) == pytest.approx((191, 191, 191), abs=1)


@pytest.mark.parametrize("profile", [SRGB, b"not a profile"])
def test_an_srgb_or_a_broken_profile_changes_no_value(profile):
    assert shown(image_bytes(color=(55, 3, 201), icc_profile=profile)) == (55, 3, 201)


@pytest.mark.parametrize(
    "content",
    [
        saved(np.full((8, 8), 2**15, np.uint16), "PNG"),
        saved(np.full((8, 8), 2**15, np.uint16), "TIFF"),
        saved(np.full((8, 8), 2**30, np.int32), "TIFF"),
        saved(np.full((8, 8), 0.5, np.float32), "TIFF"),
        b"P5 8 8 1023\n" + (512).to_bytes(2) * 64,
        b"P5 8 8 4095\n" + (2048).to_bytes(2) * 64,
    ],
    ids=["png 16", "tiff 16", "tiff 32", "tiff float", "pgm 10", "pgm 12"],
)
def test_every_bit_depth_is_scaled_by_its_own_range(content):
    assert shown(content) == (128, 128, 128)


def test_exif_after_the_pixels_is_planned_with():
    (exif := Image.Exif())[0x0112] = 6
    chunk = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    framed = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    png = image_bytes((48, 32))
    content = png[:-12] + framed + png[-12:]  # before IEND
    assert upright_size(io.BytesIO(content)) == decode_image(content).size == (32, 48)


@pytest.mark.parametrize("mode", ["RGB", "RGB;16"])
def test_a_phones_heic_is_read_upright(tmp_path, mode):
    (exif := Image.Exif())[0x0112] = 6
    pixels = np.zeros((32, 48, 3), np.uint8 if mode == "RGB" else np.uint16)
    pixels[16:, :16] = np.iinfo(pixels.dtype).max  # the top left, once it is turned
    heif = pillow_heif.from_bytes(mode, (48, 32), pixels.tobytes())
    heif.save(file := io.BytesIO(), exif=exif.tobytes())
    (visit,) = visits_of(write_files(tmp_path, {"a.HEIC": file.getvalue(), "a.txt": "x"}))
    image = decode_image(visit.read().files["heic"])
    assert visit.members["heic"][2:4] == image.size == (32, 48)
    assert min(image.getpixel((4, 4))) > 245 and max(image.getpixel((28, 4))) < 10
