"""`builtin:scenes`: simple captioned images in several sizes, drawn on first use.

Runs resume on these shards, so what a version draws must never change.
"""

import io
import json
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock
from PIL import Image, ImageDraw

from ds_train.data.sources.shard_writer import write_shards
from ds_train.files import cache_dir
from ds_train.output import new_folder

SCENES_VERSION = 1
NUM_SCENES = 1024
SIZES = ((48, 48), (64, 64), (72, 72), (64, 48), (80, 60), (48, 64), (60, 80))
SHAPES = {"circle": 0.4, "square": 1 / 3, "triangle": 0.42}  # half-widths, of the shorter side
COLORS = {
    "red": (225, 40, 40),
    "green": (40, 180, 70),
    "blue": (45, 90, 235),
    "yellow": (245, 205, 30),
    "purple": (165, 60, 205),
}
BACKGROUNDS = {"white": (245, 245, 245), "black": (15, 15, 15), "gray": (128, 128, 128)}
_SUPERSAMPLING = 3


@dataclass(frozen=True)
class Scene:
    size: tuple[int, int]
    shape: str
    color: str
    background: str
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in pixels."""

    @classmethod
    def numbered(cls, number: int) -> "Scene":
        # `random()` is the one method whose values Python keeps the same across releases.
        draw = random.Random(number).random
        width, height = SIZES[int(draw() * len(SIZES))]
        shape, color, background = (
            list(options)[int(draw() * len(options))] for options in (SHAPES, COLORS, BACKGROUNDS)
        )
        x, y, radius = width / 2, height / 2, SHAPES[shape] * min(width, height)
        box = (x - radius, y - radius, x + radius, y + radius)
        return cls((width, height), shape, color, background, box)

    def captions(self) -> list[str]:
        subject = f"a {self.color} {self.shape}"
        return [f"{subject} on {self.background}", f"{self.background} behind {subject}"]

    def render(self) -> Image.Image:
        size = (self.size[0] * _SUPERSAMPLING, self.size[1] * _SUPERSAMPLING)
        image = Image.new("RGB", size, BACKGROUNDS[self.background])
        left, top, right, bottom = box = [edge * _SUPERSAMPLING for edge in self.box]
        pen, fill = ImageDraw.Draw(image), COLORS[self.color]
        if self.shape == "circle":
            pen.ellipse(box, fill)
        elif self.shape == "square":
            pen.rectangle(box, fill)
        else:
            pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill)
        return image.reduce(_SUPERSAMPLING)

    def bitmap(self) -> bytes:
        """Uncompressed, so that the files' sizes, and with them a source's fingerprint, do not
        depend on the compression library of the host that draws them."""
        file = io.BytesIO()
        self.render().save(file, "BMP")
        return file.getvalue()


def scene_shards() -> Path:
    return drawn_shards(f"scenes-v{SCENES_VERSION}", _captioned)


def drawn_shards(
    name: str, files_of: Callable[[int], dict[str, bytes]], count: int = NUM_SCENES
) -> Path:
    """A folder in the cache, with a sample for each scene's number."""
    folder = cache_dir() / name
    with FileLock(folder.with_suffix(".lock")):  # one rank draws, and the others wait
        if not folder.exists():
            with new_folder(folder) as scratch:
                samples = ((f"{number:06d}", files_of(number)) for number in range(count))
                write_shards(samples, scratch, shard_samples=256)
    return folder


def _captioned(number: int) -> dict[str, bytes]:
    scene = Scene.numbered(number)
    record = asdict(scene) | {"captions": scene.captions()}
    return {
        "bmp": scene.bitmap(),
        "txt": scene.captions()[0].encode(),
        "json": json.dumps(record).encode(),
    }
