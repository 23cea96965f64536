"""From an outline's pieces to their segments. Training and sampling share it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ds_train.data.records.images import decode_image
from ds_train.data.records.reduced import Picture, StoredPicture
from ds_train.families.modus.masks import Masks
from ds_train.families.modus.offers import Offer, Stored, asking, telling
from ds_train.families.modus.packing import ModalText
from ds_train.families.modus.registry import Slot
from ds_train.families.modus.samples import ASKING, TELLING, VALUE, instruction
from ds_train.families.modus.tokens import ModusVocabulary
from ds_train.families.unified.data.batches import SegmentMaker
from ds_train.families.unified.data.outline import Drawing, Piece, View, Words
from ds_train.families.unified.data.segments import Latents, Segment
from ds_train.families.unified.data.timesteps import draw_time


def loaded(
    offer: Offer, files: Mapping[str, bytes], rng: np.random.Generator, may_reduce: bool | None
) -> Offer:
    """With its picture decoded or painted. Given `may_reduce`, decoding waits for a size."""
    if isinstance(offer.value, Stored):
        content = files[offer.value.field]
        if may_reduce is None:
            return offer._replace(value=decode_image(content))
        return offer._replace(value=StoredPicture(content, may_reduce))
    if isinstance(offer.value, Masks):
        return offer._replace(value=offer.value.painted(rng))
    return offer


@dataclass(frozen=True)
class Presenter:
    maker: SegmentMaker
    vocabulary: ModusVocabulary

    def segments(
        self, pieces: Iterable[tuple[Slot, Offer, Piece]], rng: np.random.Generator
    ) -> list[Segment]:
        return [self._segment(*each, rng) for each in pieces]

    def _segment(self, slot: Slot, offer: Offer, piece: Piece, rng: np.random.Generator) -> Segment:
        maker, markers = self.maker, self.vocabulary.markers[slot.owner]
        if isinstance(piece, Words):
            if piece.option == VALUE:
                return self._tokens(slot, offer, is_scored=piece.answer is not None)
            wording = {ASKING: asking, TELLING: telling}.get(piece.option)
            text = wording(slot, offer.words) if wording else instruction(slot, piece.option)
            return maker.prompt(text)
        if not isinstance(piece, View | Drawing):
            return piece
        assert isinstance(offer.value, Picture)
        if isinstance(piece, View):
            return replace(maker.seen(offer.value, piece.grid), ids=markers)
        clean = Latents(markers, piece.grid, maker.canvas(offer.value, piece.grid, rng))
        if not piece.is_target:
            return clean
        return maker.noised(clean, draw_time(maker.outliner.recipe.flow, rng), rng)

    def _tokens(self, slot: Slot, offer: Offer, is_scored: bool) -> ModalText:
        value, (start, end) = offer.value, self.vocabulary.markers[slot.owner]
        inner = self.vocabulary.encode(value) if isinstance(value, str) else value
        assert isinstance(inner, np.ndarray)
        ids = np.concatenate([[start], inner, [end]])
        count = len(ids) - 1 if is_scored else 0
        is_reweighted = self.maker.outliner.recipe.text.reduction == "square"
        weights = np.full(count, (len(ids) - 1) ** -0.5 if is_reweighted else 1.0)
        return ModalText(ids, "causal", np.arange(count), ids[1 : count + 1], weights, slot.owner)
