"""A unified sample on the page of `ds-train check`: its segments, in order."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ds_train.families.preview import shown_mask, token_runs
from ds_train.families.unified.data.segments import Latents, Segment, Text, VitImage
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.family import Shown


def show_example(
    vocabulary: Vocabulary, segments: Sequence[Segment], is_flipped: bool
) -> list[Shown]:
    shown = []
    for segment in segments:
        if isinstance(segment, Text):
            shown += _text(vocabulary, segment)
        elif isinstance(segment, VitImage):
            note = _marker(vocabulary, segment) + "ViT"
            shown.append(Shown(Image.fromarray(segment.pixels), note=note))
        elif isinstance(segment, Latents):
            assert segment.canvas is not None
            is_target = segment.noise is not None
            note = _marker(vocabulary, segment)
            note += f"{1 - segment.t:.0%} noise" if is_target else "clean latents"
            note += ", flipped" if is_flipped else ""
            shown.append(Shown(Image.fromarray(segment.canvas.pixels), is_target, note=note))
            if segment.mask is not None:
                shown.append(shown_mask(segment.mask))
        else:
            shown.append(Shown("", note="image dropped"))
    if not any(isinstance(segment, Text) for segment in segments):
        shown.insert(0, Shown("", note="no text"))
    return shown


def _marker(vocabulary: Vocabulary, image: VitImage | Latents) -> str:
    """Its start marker, where that tells one kind of image from another."""
    start = int(image.ids[0])
    is_plain = start == vocabulary.image_markers[0]
    return "" if is_plain else f"{vocabulary.tokenizer.decode([start])} "


def _text(vocabulary: Vocabulary, text: Text) -> list[Shown]:
    is_causal = text.mode == "causal"
    targets = text.loss_at + is_causal  # a causal token is scored on the one that follows it
    ids, has_loss = text.ids.copy(), np.zeros(len(text.ids), bool)
    ids[targets], has_loss[targets] = text.labels, True
    return token_runs(vocabulary.tokenizer, ids, has_loss, None if is_causal else has_loss)
