import io
import random
import struct

import numpy as np
import pytest
from PIL import Image

from ds_train.data.records.images import cover_and_crop, decode_image, upright_size
from ds_train.errors import SkipSample
from tests.helpers import image_bytes

# How a camera stores an upright picture, for each EXIF orientation.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_images_are_measured_and_decoded_upright(format, orientation):
    upright = Image.new("RGB", (48, 32), "black")
    upright.paste("white", (0, 0, 16, 16))
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    upright.transpose(STORED_AS[orientation]).save(file, format, exif=exif, lossless=True)
    assert upright_size(io.BytesIO(file.getvalue())) == (48, 32)
    decoded = np.asarray(decode_image(file.getvalue()), int)
    assert np.abs(decoded - np.asarray(upright)).max() < 8


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mode": "RGBA", "color": (0, 0, 255, 0)}, (255, 255, 255)),
        ({"mode": "RGBA", "color": (0, 0, 255, 51)}, (204, 204, 255)),
        ({"mode": "LA", "color": (0, 51)}, (204, 204, 204)),
        ({"mode": "L", "color": 70}, (70, 70, 70)),
        ({"mode": "1", "color": 1}, (255, 255, 255)),
        ({"mode": "P", "color": (10, 20, 30)}, (10, 20, 30)),
        ({"mode": "P", "color": (10, 20, 30), "transparency": 0}, (255, 255, 255)),
        ({"mode": "I;16", "color": 70 * 257}, (70, 70, 70)),
        ({"mode": "CMYK", "color": (255, 0, 0, 0), "format": "TIFF"}, (0, 255, 255)),
    ],
)
def test_every_mode_becomes_rgb_on_white(options, expected):
    assert decode_image(image_bytes(**options)).getpixel((0, 0)) == expected


def test_damaged_images_are_skipped():
    cut = image_bytes((200, 200), "JPEG")[:800]
    assert upright_size(io.BytesIO(cut)) == (200, 200)
    assert upright_size(io.BytesIO(b"<html>")) == (0, 0)
    with pytest.raises(SkipSample, match="cannot be decoded"):
        decode_image(cut)


def test_cropping_halves_then_covers_then_cuts_the_centre():
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(70, 135, 3), dtype="u1"))
    halved = picture.resize((67, 35), Image.Resampling.BOX).resize((33, 17), Image.Resampling.BOX)
    expected = halved.resize((31, 16), Image.Resampling.BICUBIC).crop((3, 0, 27, 16))
    assert cover_and_crop(picture, (24, 16)).tobytes() == expected.tobytes()


def test_a_sliver_is_cropped_without_being_enlarged_whole():
    sliver = Image.new("RGB", (60_000, 1), "black")
    sliver.paste("white", (29_990, 0, 30_010, 1))
    assert np.asarray(cover_and_crop(sliver, (2048, 512))).min() == 255


def test_an_odd_exif_tag_does_not_cost_the_image():
    # The orientation, and a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert decode_image(image_bytes((8, 4), "JPEG", exif=exif)).size == (4, 8)


def test_floating_point_images_of_unknown_range_are_skipped():
    with pytest.raises(SkipSample, match="floating-point"):
        decode_image(image_bytes(format="TIFF", mode="F", color=7.0))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"])
def test_any_damage_is_a_skip_or_a_image(format):
    rng, skips = random.Random(0), 0
    for _ in range(100):
        data = bytearray(image_bytes((16, 16), format))
        for _ in range(3):
            data[rng.randrange(min(len(data), 300))] = rng.randrange(256)
        width, height = upright_size(io.BytesIO(data))
        try:
            assert width * height > 10**6 or decode_image(bytes(data)).mode == "RGB"
        except SkipSample:
            skips += 1
    assert skips
