"""The recipe keys that the families which draw have in common."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ds_train.recipe.validation import Count, HubSection, Location, Name, also_reads

FLUX = "black-forest-labs/FLUX.1-dev"


@also_reads(str)
def _read_size(value: Any) -> Any:
    if isinstance(value, str | int):
        sides = re.fullmatch(r"(\d+)(?:\s*[xX]\s*(\d+))?", str(value))
        if sides is None:
            raise ValueError(f"write a size as 1024, 1344x768 or [1344, 768], not '{value}'.")
        return sides[1], sides[2] or sides[1]
    return value


Side = Annotated[Count, Field(le=8192)]
ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_read_size)]
Solver = Literal["euler", "midpoint", "rk4", "dpm"]


class VaeSection(HubSection):
    path: Location = FLUX
    """A diffusers `AutoencoderKL`, a pipeline that has one, or FLUX's `ae.safetensors`."""
    revision: Name | None = None
    """A branch, tag or commit of that Hub name. By default, the latest when the run begins."""
    subfolder: str = "vae"
    """Where in `path` it lies, unless `path` is itself the model's folder."""
    channels: Count = 16
    """Its latent channels."""
    stride: Count = 8
    """Pixels per latent, along a side."""
