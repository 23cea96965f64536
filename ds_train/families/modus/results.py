"""What has been generated, as pictures and texts: boxes and masks are drawn on the picture."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ds_train.families.modus.masks import TAB20, foreground
from ds_train.families.modus.offers import Offer
from ds_train.families.modus.registry import RGB, Slot
from ds_train.families.modus.tokens import ModusVocabulary

_LEAST_SIDE = 192  # of a picture that is drawn on


class Boxes(NamedTuple):
    edges: np.ndarray  # [boxes, 4], as fractions of the picture
    classes: np.ndarray  # [boxes]; 0 where there are none


@dataclass(frozen=True)
class Results:
    vocabulary: ModusVocabulary

    def codes(self, slot: Slot, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.vocabulary.codes[slot.owner], ids)

    def boxes(self, slot: Slot, ids: np.ndarray) -> Boxes:
        has_classes = slot.modality.layout == "detections"
        rows = ids.reshape(-1, 4 + has_classes)
        classes = self.codes(slot, rows[:, 4]) if has_classes else np.zeros(len(rows), np.int64)
        return Boxes(self.vocabulary.boxes(rows[:, :4]), classes)

    def shown(
        self, slot: Slot, offer: Offer, known: Sequence[tuple[Slot, Offer]]
    ) -> dict[str, Image.Image | str]:
        """By the end of each part's name. `known` has the picture to draw on."""
        value = offer.value
        if isinstance(value, Image.Image) and slot.modality.layout == "masks":
            return {"": value, "-drawn": _with_masks(_backdrop(known), value)}
        if not isinstance(value, np.ndarray):
            assert isinstance(value, Image.Image | str)
            return {"": value}
        if not slot.modality.has_boxes:
            return {"": json.dumps(self.codes(slot, value).tolist())}
        boxes, listed = self.boxes(slot, value), []
        for edges, label in zip(*boxes, strict=True):
            name = {"phrase": offer.words} if slot.needs_words else {"label": int(label)}
            listed.append(name | {"bbox": np.rint(1000 * edges).astype(int).tolist()})
        drawn = _with_boxes(_backdrop(known), boxes, offer.words)
        return {"": json.dumps(listed, ensure_ascii=False), "-drawn": drawn}


def _backdrop(known: Sequence[tuple[Slot, Offer]]) -> Image.Image:
    """The latest RGB picture, or else another, large enough to draw on."""
    in_order = sorted(known, key=lambda pair: pair[0].name == RGB)
    pictures = [offer.value for _, offer in in_order if isinstance(offer.value, Image.Image)]
    picture = pictures[-1] if pictures else Image.new("RGB", (_LEAST_SIDE, _LEAST_SIDE))
    zoom = math.ceil(_LEAST_SIDE / max(picture.size))
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)


def _with_masks(backdrop: Image.Image, masks: Image.Image) -> Image.Image:
    """All else is dimmed, so that a mask shows on an object of its own colour too."""
    masks = masks.resize(backdrop.size, Image.Resampling.NEAREST)
    dimmed = backdrop.point(lambda value: value // 3)
    inside = Image.fromarray(foreground(masks))
    return Image.composite(Image.blend(backdrop, masks, 0.5), dimmed, inside)


def _with_boxes(backdrop: Image.Image, boxes: Boxes, words: str) -> Image.Image:
    pen, width = ImageDraw.Draw(backdrop), max(max(backdrop.size) // 200, 2)
    for edges, label in zip(*boxes, strict=True):
        corners = (edges * (backdrop.size * 2)).tolist()
        color = tuple(TAB20[(2 + 2 * label) % len(TAB20)].tolist())
        pen.rectangle(corners, outline=color, width=width)
        place, text = (corners[0] + width, corners[1] + width), words or str(label)
        pen.text(place, text, "white", font_size=6 * width, stroke_width=1, stroke_fill="black")
    return backdrop
