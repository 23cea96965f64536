"""What a family does for `ds-train cache`, and the check that a cache suits a recipe."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ds_train.checkpoint.migrate import is_same_setting
from ds_train.data.samples import Sample
from ds_train.data.sources.encoded import TENSORS, Header, damaged
from ds_train.errors import SourceError
from ds_train.recipe.data_schema import Source

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)


class Cacher(Protocol):
    """What a family does for `ds-train cache`."""

    def keeps_images(self, source: Source) -> bool:
        """Whether training still needs their files."""

    def settings(self) -> dict[str, str]:
        """By recipe key, all that the outputs depend on."""

    def source_settings(self, source: Source) -> dict[str, str]:
        """The same for a source's own keys. It leaves out those that have their defaults."""

    def still_running(self, source: Source) -> Sequence[str]:
        """Which encoders training must run in spite of the cache, and why."""

    def inputs(self, sample: Sample) -> Any:
        """In a loader process: all that any visit would give the encoders."""

    def outputs(self, inputs: Sequence[Any]) -> "Sequence[Mapping[str, Tensor]]":
        """On the device: each sample's tensors, by name."""


def stored_tensors(sample: Sample) -> "dict[str, Tensor]":
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        return load(sample.files[TENSORS]) if TENSORS in sample.files else {}
    except SafetensorError:
        raise damaged(sample.visit.shard) from None


def changed_settings(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [key for key in {**then, **now} if not is_same_setting(then.get(key), now.get(key))]


def check_headers(source: Source, headers: Sequence[Header], cacher: Cacher | None) -> None:
    path = source.path
    if len({header.role for header in headers}) > 1:
        raise SourceError(
            f"{path} holds a cache's training and validation samples. Name one of "
            "its folders, or train with its recipe.yaml."
        )
    now = cacher.settings() | cacher.source_settings(source) if cacher else {}
    for header in headers:
        then = header.settings
        if not (changed := changed_settings(then, now)):
            continue
        lines = "".join(
            f"  {k}: {then.get(k, 'unset')} -> {now.get(k, 'unset')}\n" for k in changed
        )
        raise SourceError(
            f"{path} is a cache that was made with other settings:\n{lines}"
            "Restore those, or run 'ds-train cache' again on the original data."
        )
    for reason in cacher.still_running(source) if cacher else ():
        logger.info(f"{path} is a cache, but {reason}.")
