"""Generating modalities one after another, each from the inputs and from those before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from PIL.Image import Image
from torch import Tensor

from ds_train.families.modus.decoding import write_codes
from ds_train.families.modus.offers import Offer
from ds_train.families.modus.presenting import Presenter
from ds_train.families.modus.recipe import ModusSample
from ds_train.families.modus.registry import RGB, TEXT, Slot
from ds_train.families.modus.samples import Choice, Composer, RowMeasurer
from ds_train.families.unified.data.segments import Grid, Latents, Segment, Text
from ds_train.families.unified.generate.context import Context, Runner
from ds_train.families.unified.generate.drawing import Contexts, Guidance, draw_latents
from ds_train.families.unified.generate.writing import write_tokens

Segments = tuple[Segment, ...]


class History(NamedTuple):
    """The segments of the three contexts."""

    full: Segments = ()
    without_text: Segments = ()
    without_images: Segments = ()

    def given(self, segments: Sequence[Segment]) -> "History":
        """Text guidance leaves out the last input, if that is text."""
        history = self
        for segment in segments:
            after = history.generated([segment])
            kept = history.full if isinstance(segment, Text) else after.full
            history = after._replace(without_text=kept)
        return history

    def generated(self, segments: Sequence[Segment]) -> "History":
        texts = [segment for segment in segments if isinstance(segment, Text)]
        pictures = [segment for segment in segments if not isinstance(segment, Text)]
        return History(
            (*self.full, *segments), (*self.without_text, *pictures), (*self.without_images, *texts)
        )


@dataclass
class Chain:
    runner: Runner
    measurer: RowMeasurer
    composer: Composer
    presenter: Presenter
    decode: Callable[[Tensor, Grid, str], Image]
    rng: np.random.Generator
    known: list[tuple[Slot, Offer]] = field(default_factory=list)
    history: History = field(default_factory=History)
    _contexts: dict[tuple[int, ...], tuple[Segments, Context]] = field(default_factory=dict)

    def give(self, slot: Slot, offer: Offer) -> None:
        self.history = self.history.given(self._as_condition(slot, offer))
        self.known.append((slot, offer))

    def keep(self, slot: Slot, offer: Offer) -> None:
        """A result joins as training would give it, without the instruction that asked for it."""
        self.history = self.history.generated(self._as_condition(slot, offer))
        self.known.append((slot, offer))

    def generate(self, slot: Slot, words: str, grid: Grid, settings: ModusSample) -> Offer:
        """`words` are the phrase, the category or the question, where it needs any."""
        vocabulary, asked = self.presenter.vocabulary, Offer("", words * slot.needs_words)
        if slot.name == TEXT:
            ids = write_tokens(self.runner, self._question(words), vocabulary, settings)
            return Offer(vocabulary.decode(ids))
        history = self.history
        if piece := self.composer.instruction(Choice(slot, 0, self.measurer.measured(slot, asked))):
            history = history.given(self.presenter.segments([(slot, asked, piece)], self.rng))
        if slot.modality.kind == "text":
            ids = write_tokens(self.runner, [], vocabulary, settings, self._read(history.full))
            return Offer(vocabulary.decode(ids))
        if slot.modality.kind == "image":
            return asked._replace(value=self._draw(slot, history, grid, settings))
        contexts = [history.full]
        if settings.token_guidance != 1:
            contexts.append(
                history.without_text if slot.modality.has_boxes else history.without_images
            )
        written = write_codes(
            self.runner, list(map(self._read, contexts)), slot, vocabulary, settings
        )
        return asked._replace(value=written)

    def _draw(self, slot: Slot, history: History, grid: Grid, settings: ModusSample) -> Image:
        guidance = Guidance.of(settings, has_image=len(history.without_images) < len(history.full))
        if settings.negative_prompt:
            negative = self.presenter.maker.prompt(settings.negative_prompt)
            history = history._replace(without_text=(*history.without_text, negative))
        start = Latents(self.presenter.vocabulary.markers[slot.owner], grid, None)
        start = self.presenter.maker.noised(start, 1.0, self.rng)
        contexts = Contexts(*map(self._read, history))
        rows = draw_latents(self.runner, contexts, start, guidance, settings)
        return self.decode(rows, grid, slot.name)

    def _question(self, text: str) -> list[Segment]:
        """Conversations show their pictures to the ViT alone."""
        maker, segments = self.presenter.maker, list[Segment]()
        for slot, offer in self.known:
            if isinstance(offer.value, Image):
                sizers = maker.outliner.sizers
                sizer = sizers.vit if slot.name == RGB else sizers.vit_condition
                seen = maker.seen(offer.value, sizer.grid(offer.value.size))
                segments.append(replace(seen, ids=self.presenter.vocabulary.markers[slot.owner]))
            else:
                segments += self._as_condition(slot, offer)
        return [*segments, maker.prompt(text)]

    def _as_condition(self, slot: Slot, offer: Offer) -> list[Segment]:
        choice = Choice(slot, 0, self.measurer.measured(slot, offer))
        pieces = self.composer.condition([choice], is_kept=lambda _: True)
        return self.presenter.segments([(slot, offer, piece) for _, piece in pieces], self.rng)

    def _read(self, segments: Segments) -> Context:
        """Each prefix is run once. The segments are held with it, so that their ids stay theirs."""
        if (key := tuple(map(id, segments))) not in self._contexts:
            context = self.runner.read(
                segments[-1:], self._read(segments[:-1]) if segments else None
            )
            self._contexts[key] = segments, context
        return self._contexts[key][1]
