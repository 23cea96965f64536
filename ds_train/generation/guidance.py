"""Classifier-free guidance (Ho and Salimans, 2022), with limits on the guided velocity's norm."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor


def guide(
    conditional: Tensor,
    unconditional: Tensor,
    scale: float,
    norm: Literal["cap", "rows", "none"],
    cap: float,
) -> Tensor:
    """Away from one condition. All are [images, channels, height, width]."""
    guided = torch.lerp(unconditional, conditional, scale)
    if norm == "none":
        return guided
    dims = (1, 2, 3) if norm == "cap" else (3,)
    wanted, actual = (torch.linalg.vector_norm(v, 2, dims, True) for v in (conditional, guided))
    ratio = wanted / actual.clamp(min=1e-12)
    return guided * ((cap * ratio).clamp(max=1) if norm == "cap" else ratio)


class DualGuidance(NamedTuple):
    """Away from the text, and then away from the given images."""

    text: float
    image: float
    renorm: Literal["global", "channel", "text_channel", "none"]
    renorm_min: float

    def apply(self, full: Tensor, without_text: Tensor, without_images: Tensor) -> Tensor:
        """Each is [tokens, features]."""
        guided = without_text + self.text * (full - without_text)
        if self.renorm == "text_channel":
            guided = self._capped(guided, full, dim=(1,))
        guided = without_images + self.image * (guided - without_images)
        if self.renorm in ("global", "channel"):
            guided = self._capped(guided, full, dim=(0, 1) if self.renorm == "global" else (1,))
        return guided

    def _capped(self, guided: Tensor, full: Tensor, dim: tuple[int, ...]) -> Tensor:
        limit, norm = (torch.linalg.vector_norm(v, dim=dim, keepdim=True) for v in (full, guided))
        return guided * (limit / (norm + 1e-8)).clamp(self.renorm_min, 1)
