"""What decoding JPEGs at a reduced size saves, and how far its pixels lie from a whole decoding's.

Reads the JPEGs of 3 megapixels or more below a folder, and crops each as Lumina does.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from ds_train.data.records.buckets import Size, grids_within, nearest_bucket
from ds_train.data.records.reduced import LazyImage

LEAST_PIXELS = 3_000_000
CELL, MAX_ASPECT, REPEATS = 32, 4, 5


def cropped(content: bytes, size: Size, may_reduce: bool) -> tuple[np.ndarray, float]:
    """And the median of the milliseconds that it took."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        pixels = np.array(LazyImage(content, may_reduce).cover_and_crop(size))
        times.append(1000 * (time.process_time() - start))
    return pixels.astype(float), statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=512, help="the side of a square crop")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # as in a loader's worker
    grids = grids_within((arguments.size // CELL) ** 2, MAX_ASPECT)
    buckets = tuple((columns * CELL, rows * CELL) for columns, rows in grids)
    for path in sorted(arguments.folder.rglob("*.jpg")):
        image = LazyImage(content := path.read_bytes(), may_reduce=True)
        width, height = image.size
        if width * height < LEAST_PIXELS:
            continue
        size = nearest_bucket(image.size, buckets)
        (whole, slow), (reduced, fast) = (cropped(content, size, each) for each in (False, True))
        with np.errstate(divide="ignore"):
            psnr = 10 * np.log10(255**2 / np.mean((whole - reduced) ** 2))
        print(
            f"{path.name}: {width}x{height} at 1/{image.factor_for(size)}, {slow:.0f} ms to "
            f"{fast:.0f} ms ({slow / fast:.1f} times), {psnr:.1f} dB"
        )


if __name__ == "__main__":
    main()
