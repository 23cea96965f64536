"""How close a generated modality is to the true one."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ds_train.checkpoint.migrate import MOVED_FUNCTIONS
from ds_train.checkpoint.weights import open_weight_file
from ds_train.errors import UserError, first_line
from ds_train.families import look_in_working_folder
from ds_train.families.modus.masks import foreground
from ds_train.families.modus.offers import Offer
from ds_train.families.modus.registry import Slot
from ds_train.families.modus.results import Boxes, Results

Decoder = Callable[[np.ndarray], object]  # [length] codes -> [vectors, width], or one vector


def open_decoder(slot: Slot, location: str) -> Decoder:
    key = f"validation.decoders.{slot.name}"
    if Path(location).is_file():
        tables = list(open_weight_file(Path(location)).values())
        if [(len(t.shape), *t.shape[:1]) for t in tables] != [(2, slot.modality.codes)]:
            raise UserError(
                f"{key}: {location} should hold one [{slot.modality.codes}, width] tensor."
            )
        return tables[0].read().numpy().__getitem__
    look_in_working_folder()
    try:
        decoder = pkgutil.resolve_name(MOVED_FUNCTIONS.get(location, location))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{key}: {location} is neither a file nor module:function: {first_line(error)}."
        ) from None
    try:  # now, and not at the first validation, with hours of training unsaved
        _vectors(decoder, np.zeros(slot.modality.length or 0, np.int64))
    except Exception as error:
        raise UserError(
            f"{key}: {location} should take a NumPy array of codes and return vectors: "
            f"{first_line(error)}"
        ) from None
    return decoder


def _vectors(decoder: Decoder, codes: np.ndarray) -> torch.Tensor:
    return torch.as_tensor(decoder(codes)).float()


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[n, 4] and [m, 4] -> [n, m] intersections over unions."""
    a, b = first[:, None], second[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(min=0).prod(axis=2)
    areas = [(box[..., 2:] - box[..., :2]).prod(axis=2) for box in (a, b)]
    return shared / np.maximum(areas[0] + areas[1] - shared, 1e-12)


def box_iou(made: Boxes, true: Boxes, is_one_box: bool) -> float:
    """Each box counts with its best match of its class, so extra and missing ones both cost."""
    matches = overlaps(made.edges, true.edges) * (made.classes[:, None] == true.classes)
    if is_one_box:  # the model is asked for any one of them
        return float(matches.max())
    return float(np.concatenate([matches.max(axis=0), matches.max(axis=1)]).mean())


@dataclass(frozen=True)
class Scorer:
    results: Results
    decoders: Mapping[str, Decoder]

    def figures(self, slot: Slot, made: Offer, true: Offer) -> dict[str, float]:
        ours, theirs = made.value, true.value
        if isinstance(ours, Image.Image) and isinstance(theirs, Image.Image):
            theirs = theirs.resize(ours.size, Image.Resampling.BICUBIC)
            if slot.modality.layout == "masks":  # their colours are arbitrary
                a, b = foreground(ours), foreground(theirs)
                return {"mask_iou": (a & b).sum() / max((a | b).sum(), 1)}
            return {"image_error": abs(np.asarray(ours, float) - np.asarray(theirs)).mean() / 255}
        if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)):
            return {"exact_match": float(ours == theirs)}
        if slot.modality.has_boxes:
            boxes = self.results.boxes(slot, ours), self.results.boxes(slot, theirs)
            return {"box_iou": box_iou(*boxes, is_one_box=slot.needs_words)}
        figures = {"code_accuracy": float((ours == theirs).mean())}
        if decoder := self.decoders.get(slot.name):
            first, second = (_vectors(decoder, self.results.codes(slot, x)) for x in (ours, theirs))
            figures["cosine"] = float(torch.cosine_similarity(first, second, dim=-1).mean())
        return figures
