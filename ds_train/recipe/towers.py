"""A part of a model that is either pretrained, or built from its sizes."""

from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import model_validator

from ds_train.recipe.validation import Count, HubSection, Location, Name


class Tower(HubSection):
    scratch_sizes: ClassVar[Mapping[str, int]]

    path: Location | None = None
    """A pretrained model. A path alone stands for the section. Without one, the sizes apply."""
    revision: Name | None = None
    """A branch, tag or commit of that Hub name. By default, the latest when the run begins."""
    width: Count | None = None
    """The size of a token's state."""
    layers: Count | None = None
    """Its blocks."""
    heads: Count | None = None
    """Its attention heads."""
    mlp_width: Count | None = None
    """The hidden size of its MLPs."""

    def sizes(self) -> dict[str, int]:
        return dict(self.scratch_sizes) | self._given_sizes()

    def _given_sizes(self) -> dict[str, int]:
        return self.model_dump(include=set(self.scratch_sizes), exclude_none=True)

    @model_validator(mode="after")
    def _sizes_apply(self) -> Self:
        if self.path and (given := list(self._given_sizes())):
            raise ValueError(f"a pretrained model has its own {given[0]}. Remove it, or the path.")
        sizes = self.sizes()
        if sizes["width"] % (2 * sizes["heads"]) or sizes["heads"] % sizes.get("kv_heads", 1):
            raise ValueError(
                f"width ({sizes['width']}) must be an even multiple of heads ({sizes['heads']}), "
                "and heads a multiple of any kv_heads."
            )
        return self
