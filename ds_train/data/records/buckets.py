"""Aspect-ratio buckets: the crop sizes of a resolution, and the one nearest to an image."""

import math
from collections.abc import Iterator
from functools import lru_cache

Size = tuple[int, int]  # width, height


def grids_within(budget: int, max_aspect: float) -> Iterator[Size]:
    """Columns and rows along the edge of `columns * rows <= budget`, from wide to tall."""
    columns = math.isqrt(math.ceil(budget * max_aspect))  # anything wider is too elongated
    rows = max(budget // (columns + 1), 1)
    columns = min(columns, budget)
    while rows <= max_aspect * columns:
        if columns <= max_aspect * rows:
            yield columns, rows
        if columns * (rows + 1) <= budget:
            rows += 1
        else:
            columns -= 1


@lru_cache(maxsize=65_536)
def nearest_bucket(size: Size, buckets: tuple[Size, ...]) -> Size:
    """The bucket that crops away least. Ties go to the larger one."""

    def kept_share(bucket: Size) -> float:
        # Whole numbers up to the division, so that equal aspect ratios tie exactly.
        across, down = bucket[0] * size[1], bucket[1] * size[0]
        return min(across, down) / max(across, down)

    return max(buckets, key=lambda bucket: (kept_share(bucket), bucket))
