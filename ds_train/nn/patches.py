"""Between pictures and rows of patches. Patches run row by row; channels vary fastest."""

from torch import Tensor


def patchify(images: Tensor, size: int) -> Tensor:
    """[images, channels, height, width] -> [patches, size * size * channels]; remainders go."""
    patches = images.unfold(2, size, size).unfold(3, size, size)  # [n, c, rows, columns, y, x]
    return patches.permute(0, 2, 3, 4, 5, 1).reshape(-1, size * size * images.shape[1])


def unpatchify(patches: Tensor, size: int, rows: int, columns: int) -> Tensor:
    channels = patches.shape[1] // size**2
    grid = patches.reshape(-1, rows, columns, size, size, channels)
    return grid.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, rows * size, columns * size)
