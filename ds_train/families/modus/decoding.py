"""Writing codes and boxes, with each token drawn from those that may follow."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from ds_train.families.modus.packing import ModalText
from ds_train.families.modus.recipe import ModusSample
from ds_train.families.modus.registry import Slot
from ds_train.families.modus.tokens import ModusVocabulary
from ds_train.families.unified.generate.context import Context, Runner
from ds_train.objectives.tokens import propose


def may_follow(
    slot: Slot, written: Sequence[int], vocabulary: ModusVocabulary, max_tokens: int
) -> np.ndarray | None:
    """The ids that may come next, or None once it is complete."""
    layout, codes = slot.modality.layout, vocabulary.codes[slot.owner]
    if layout == "codes":
        return codes if len(written) < (slot.modality.length or 0) else None
    num_boxes, edge = divmod(len(written), 5 if layout == "detections" else 4)
    if edge == 4:
        return codes
    coordinates = vocabulary.coordinates
    if edge >= 2:  # no box ends before it starts
        return coordinates[edge, coordinates[edge - 2].tolist().index(written[-2]) :]
    if edge or not num_boxes:
        return coordinates[edge]
    if layout == "grounding" or len(written) + 5 > max_tokens:
        return None
    return np.append(coordinates[0], vocabulary.markers[slot.owner][1])


def write_codes(
    runner: Runner,
    contexts: Sequence[Context],
    slot: Slot,
    vocabulary: ModusVocabulary,
    settings: ModusSample,
) -> np.ndarray:
    """The ids between the markers. A second context is the one that guidance steers away from."""
    rng, written = torch.Generator().manual_seed(settings.seed), list[int]()
    token, end = vocabulary.markers[slot.owner].tolist()
    for place in itertools.count(-1):
        if (allowed := may_follow(slot, written, vocabulary, settings.max_tokens)) is None:
            break
        fed = ModalText(
            np.array([token]), "causal", np.array([0]), modality=slot.owner, first_place=place
        )
        logits, contexts = zip(*(runner.step(context, fed) for context in contexts), strict=True)
        guided = torch.lerp(logits[-1], logits[0], settings.token_guidance)[:, allowed]
        if (token := int(allowed[int(propose(guided, settings, rng)[0])])) == end:
            break
        written.append(token)
    return np.array(written)
