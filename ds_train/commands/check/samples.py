"""The first samples as the model will see them, and the samples that it will not see."""

import io
import itertools
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from PIL.Image import Image

from ds_train.commands.check.data import Data
from ds_train.data.records.images import checked_image, decode_image, is_image
from ds_train.data.samples import Sample, Skipped
from ds_train.distributed.layout.workload import Planned
from ds_train.errors import SkipSample
from ds_train.family import Family, Shown

MAX_IMAGES, MAX_CHARACTERS = 70, 20_000  # of one sample
_SIDE, _TILE_SIDE, _FEW = 384, 128, 4
_PASSED_OVER = 1000  # unusable samples, after which the search for usable ones ends


class CardPart(NamedTuple):
    """A `Shown` whose image has become a thumbnail."""

    text: str
    url: str
    size: tuple[int, int]
    has_loss: bool
    is_masked: bool
    note: str
    is_heading: bool = False


class Card(NamedTuple):
    planned: Planned
    source: str
    pieces: list[CardPart]
    is_raw: bool
    common: list[Shown]
    """What it shares with other cards, which the page states once."""

    @property
    def is_tiled(self) -> bool:
        return sum(bool(piece.url) for piece in self.pieces) > _FEW

    @property
    def runs(self) -> list[tuple[bool, list[CardPart]]]:
        """Images in a row, or texts in a row. Many images flow with the text instead."""
        if self.is_tiled:
            return [(False, self.pieces)]
        runs = itertools.groupby(self.pieces, lambda piece: bool(piece.url))
        return [(are_images, list(run)) for are_images, run in runs]


def first_cards(family: Family[Any], data: Data, count: int) -> list[Card]:
    def cards() -> Iterator[Card]:
        for planned in itertools.islice(data.in_order(), count + _PASSED_OVER):
            with suppress(SkipSample):
                sample = planned.visit.read()
                shown = family.show(sample, family.encode(sample))
                parts = list(_files(sample, family) if shown is None else shown)
                source = data.sources[planned.visit.source].name
                own = list(_pieces([part for part in parts if not part.is_common]))
                yield Card(planned, source, own, shown is None, [p for p in parts if p.is_common])

    return list(itertools.islice(cards(), count))


def by_reason(skipped: Iterable[Skipped]) -> list[list[Skipped]]:
    """The commonest first. Reasons that differ only in their numbers count as one."""
    groups: dict[str, list[Skipped]] = {}
    for skip in dict.fromkeys(skipped):
        groups.setdefault(re.sub(r"\d[\d,]*", "0", skip.reason), []).append(skip)
    return sorted(groups.values(), key=len, reverse=True)


def _files(sample: Sample, family: Family[Any]) -> Iterator[Shown]:
    for field, content in sample.files.items():
        try:
            if is_image(field):
                checked_image(field, sample.visit.members, family.recipe.data.max_pixels)
                yield Shown(decode_image(content), note=field)
            else:
                yield Shown(content.decode(), note=field)
        except (SkipSample, UnicodeDecodeError):
            yield Shown("", note=f"{field}: {len(content):,} bytes")


def _pieces(parts: list[Shown]) -> Iterator[CardPart]:
    side = _TILE_SIDE if sum(isinstance(part.content, Image) for part in parts) > _FEW else _SIDE
    images, characters = MAX_IMAGES, MAX_CHARACTERS
    for part in parts:
        content, marks = part.content, (part.has_loss, part.is_masked, part.note, part.is_heading)
        if isinstance(content, str):
            yield CardPart(content[:characters], "", (0, 0), *marks)
            characters -= len(content)
        elif (images := images - 1) >= 0:
            yield CardPart("", _data_url(content, side), content.size, *marks)
        if min(images, characters) < 0:
            yield CardPart("", "", (0, 0), False, False, "the page leaves out the rest")
            return


def _data_url(image: Image, side: int) -> str:
    is_small, file = max(image.size) <= _TILE_SIDE, io.BytesIO()
    thumbnail = image.convert("RGB")
    thumbnail.thumbnail((side, side))
    thumbnail.save(file, "WEBP", lossless=is_small, quality=85)
    return f"data:image/webp;base64,{b64encode(file.getvalue()).decode()}"
