"""Where each token of a pack lies. Worked out on the host, so the forward pass only gathers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.nn.attention.patterns import Segments


class PackIndex(NamedTuple):
    """A pack has three streams: captions, patches, and the joint one of [caption, image] pairs.

    Images may share a caption, which is then embedded and refined once.
    """

    captions: Segments
    images: Segments
    joint: Segments
    caption_positions: Tensor
    """[caption tokens, 3]: (index, 0, 0)."""
    patch_positions: Tensor
    """[patches, 3]: (caption length, row, column)."""
    image_of_patch: Tensor
    """[patches]."""
    image_of_token: Tensor
    """[joint tokens]."""
    joint_sources: Tensor
    """[joint tokens]: each one's row in the caption tokens followed by the patches."""
    patches_in_joint: Tensor
    """[patches]: each one's row in the joint stream."""

    @classmethod
    def of(
        cls,
        caption_lengths: Sequence[int],
        caption_of_image: Sequence[int],
        grids: Sequence[tuple[int, int]],
    ) -> "PackIndex":
        """`grids` holds each image's rows and columns of patches."""
        lengths = np.array(caption_lengths, np.int64)
        captions = np.array(caption_of_image, np.int64)
        rows, columns = np.array(grids, np.int64).reshape(-1, 2).T
        num_text, num_patches = lengths[captions], rows * columns  # [images]

        _, word = _enumerate_rows(lengths)
        image_of_patch, patch = _enumerate_rows(num_patches)
        image_of_token, token = _enumerate_rows(num_text + num_patches)
        is_patch = token >= num_text[image_of_token]
        sources = _starts(lengths)[captions][image_of_token] + token
        sources[is_patch] = lengths.sum() + np.arange(len(patch))
        row, column = np.divmod(patch, columns[image_of_patch])
        return cls(
            Segments.of(lengths.tolist()),
            Segments.of(num_patches.tolist()),
            Segments.of((num_text + num_patches).tolist()),
            torch.from_numpy(np.stack([word, 0 * word, 0 * word], axis=1)),
            torch.from_numpy(np.stack([num_text[image_of_patch], row, column], axis=1)),
            torch.from_numpy(image_of_patch),
            torch.from_numpy(image_of_token),
            torch.from_numpy(sources),
            torch.from_numpy(np.flatnonzero(is_patch)),
        )


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def _enumerate_rows(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sequences laid end to end: each row's sequence, and its place within it."""
    sequence = np.arange(len(lengths)).repeat(lengths)
    return sequence, np.arange(len(sequence)) - _starts(lengths)[sequence]
