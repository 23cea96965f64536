"""One of kohya's subsets: a folder of images, and how it is trained."""

from pathlib import Path
from typing import Any, NamedTuple


class Subset(NamedTuple):
    path: Path
    keys: dict[str, Any]
    """A source's keys, under our names."""
    is_reg: bool = False
    """Whether it holds regularisation images."""
    dataset: int = 0
    """Those are balanced against the other subsets of their dataset."""
