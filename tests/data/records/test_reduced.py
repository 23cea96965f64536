import io
import struct

import numpy as np
import pytest
from PIL import Image

from ds_train.commands.cache.command import cache
from ds_train.data.dataset import open_sources, visits_in_order
from ds_train.data.records.images import cover_and_crop, decode_image
from ds_train.data.records.reduced import LazyImage
from ds_train.errors import SkipSample
from ds_train.families.unified.data.segments import Latents
from tests.data.records.test_images import STORED_AS
from tests.families.lumina.conftest import encoders, vae  # noqa: F401
from tests.families.unified.helpers import SMALL
from tests.helpers import build_family, image_bytes, write_tar

BICUBIC = Image.Resampling.BICUBIC


def waves(size, orientation=1, mode="RGB", format="JPEG", **options):
    """Steep enough everywhere that a shift by a part of a pixel shows."""
    y, x = np.mgrid[: size[1], : size[0]] * 30 / min(size)
    pixels = 128 + 100 * np.sin(np.stack([x, y, (x + y) / 2], axis=2))
    picture, exif, file = Image.fromarray(pixels.astype("u1")), Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    picture = picture.transpose(STORED_AS[orientation]) if orientation > 1 else picture
    picture.convert(mode).save(file, format, exif=exif, quality=95, subsampling=0, **options)
    return file.getvalue()


def distance(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).mean()


@pytest.mark.parametrize(
    "options",
    [{"orientation": n} for n in range(1, 9)]
    + [{"mode": "CMYK"}, {"mode": "L"}, {"progressive": True}],
)
@pytest.mark.parametrize(("size", "factor"), [((128, 112), 2), ((64, 72), 4), ((40, 32), 8)])
def test_a_reduced_image_shows_the_same_region(options, size, factor):
    content = waves((433, 321), **options)  # each side ends in an eighth of a reduced pixel
    stored, whole = LazyImage(content, True), decode_image(content)
    assert (stored.size, stored.factor_for(size)) == ((433, 321), factor)
    assert 0 < distance(stored.cover_and_crop(size), cover_and_crop(whole, size)) < 3
    for how in (BICUBIC, Image.Resampling.LANCZOS):
        assert distance(stored.resize(size, how), whole.resize(size, how)) < 3


def test_no_side_is_decoded_smaller_than_it_is_needed():
    stored = LazyImage(image_bytes((400, 100), "JPEG"), True)
    sizes = [(200, 50), (201, 50), (20, 51), (100, 25), (101, 25), (1, 1), (800, 800)]
    assert [stored.factor_for(size) for size in sizes] == [2, 1, 1, 4, 2, 8, 1]


@pytest.mark.parametrize(("format", "may_reduce"), [("JPEG", False), ("PNG", True)])
def test_other_images_keep_every_bit(format, may_reduce):
    content = waves((201, 133), 6, format=format)
    stored, whole = LazyImage(content, may_reduce), decode_image(content)
    assert stored.cover_and_crop((24, 16)).tobytes() == cover_and_crop(whole, (24, 16)).tobytes()
    assert stored.resize((24, 16), BICUBIC).tobytes() == whole.resize((24, 16), BICUBIC).tobytes()


def test_a_lossless_jpeg_is_decoded_whole():
    segments = {
        0xC3: struct.pack(">BHHBBBB", 8, 64, 80, 1, 1, 0x11, 0),
        0xC4: b"\0\1" + bytes(16),  # one code, for no difference from the neighbour
        0xDA: b"\1\1\0\1\0\0",
    }
    header = b"".join(struct.pack(">BBH", 255, m, len(b) + 2) + b for m, b in segments.items())
    stored = LazyImage(b"\xff\xd8" + header + bytes(640) + b"\xff\xd9", True)
    assert (np.asarray(stored.cover_and_crop((8, 8))) == 128).all()


@pytest.mark.parametrize("length", [2, 100, 2000])
def test_a_cut_jpeg_is_skipped(length):
    with pytest.raises(SkipSample, match="cannot be decoded"):
        LazyImage(waves((200, 200))[:length], True).cover_and_crop((16, 16))


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    files = {"a.jpg": waves((433, 321), 6), "a.txt": "waves"}
    return f"data.sources=[{write_tar(tmp_path_factory.mktemp('photo') / '0.tar', files)}]"


def encoded_by(family):
    sample = next(visits_in_order(open_sources(family.recipe.data, measurer=family))).read()
    return sample, family.encode(sample)


@pytest.mark.parametrize(
    ("name", "pixels_of"),
    [
        ("lumina", lambda example: example.image),
        ("nanovlm", lambda example: example.tiles),
        ("bagel", lambda segments: segments[-1].canvas.pixels),
    ],
)
def test_the_recipe_turns_it_off(photo, name, pixels_of):
    reduced, whole = (
        pixels_of(encoded_by(build_family(photo, *off, recipe=f"{name}/tiny"))[1])
        for off in ([], ["data.reduced_decoding=false"])
    )
    assert 0 < distance(reduced, whole) < 4


def test_luminas_cache_encodes_the_pixels_that_training_would(photo, vae):  # noqa: F811
    family = build_family(photo, f"encoders.vae={{path: {vae}, channels: 4, stride: 2}}")
    sample, example = encoded_by(family)
    crops = family.cacher().inputs(sample).crops.values()
    assert any(np.array_equal(crop, example.image) for crop in crops)


def test_a_unified_cache_of_whole_decodings_is_still_found(tmp_path, photo, vae):  # noqa: F811
    settings = [*SMALL, photo, f"encoders.vae={{path: {vae}, channels: 4, stride: 2}}"]
    settings += ["model.latents.patch_size=2", "data.reduced_decoding=false"]
    cache(build_family(*settings, recipe="bagel/tiny").recipe, tmp_path)
    family = build_family("data.reduced_decoding=true", recipe=tmp_path / "recipe.yaml")
    (drawn,) = (each for each in encoded_by(family)[1] if isinstance(each, Latents))
    assert drawn.canvas.posterior is not None
