"""Generating modalities one after another, each from the inputs and from those before it."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL.Image import Image, Resampling, new
from torch import Tensor

from ds_train.errors import UserError
from ds_train.families.unified.data.batches import SegmentMaker
from ds_train.families.unified.data.segments import Grid, Latents, Segment, Text
from ds_train.families.unified.generate.images import Contexts, Guidance, sample_latents
from ds_train.families.unified.generate.runner import Runner
from ds_train.families.unified.generate.text import write_tokens
from ds_train.families.unified.modus.data import make_segment
from ds_train.families.unified.modus.modalities.base import Annotation, Modality
from ds_train.families.unified.modus.modalities.plain import TextModality
from ds_train.families.unified.modus.packing import ModalText
from ds_train.families.unified.modus.recipe import ModusSample
from ds_train.families.unified.modus.recipe.registry import RGB, TEXT
from ds_train.families.unified.modus.tasks import Lengths, Pick, TaskPlanner
from ds_train.family import Prompt
from ds_train.generation.batching import Decoding
from ds_train.generation.kv_cache import KVCache
from ds_train.generation.next_token import Grammar, decode_tokens

_LEAST_SIDE = 192  # of an image that is drawn on
Segments = tuple[Segment, ...]


class Request(NamedTuple):
    given: list[tuple[Modality, Annotation]]
    targets: list[Modality]
    words: str
    """The phrase, the category or the question."""


def read_request(
    prompt: Prompt, settings: ModusSample, modalities: Mapping[str, Modality]
) -> Request | None:
    """None for a prompt without targets, which is served as BAGEL would serve it."""
    own = prompt.entry
    names = getattr(own, "targets", None) or settings.targets
    conditions = getattr(own, "conditions", None) or settings.conditions
    task = own.task if own else "auto"
    if task != "auto" and not getattr(own, "targets", None):
        return None
    if not names:
        if conditions:
            raise UserError("sample: conditions need something to generate. Give --target.")
        return None
    if (task, settings.task) != ("auto", "auto"):
        raise UserError("sample: a prompt has both a task and targets. Drop one.")
    targets, text = [modalities[name] for name in names], prompt.text.strip()
    if TEXT in names[:-1]:
        raise UserError(f"sample: '{TEXT}' answers the prompt, so it must be the last target.")
    if prompt.more_images or prompt.system or len(prompt.messages) > 1 or settings.think:
        raise UserError(
            "a prompt with targets takes one image, and no system message, history or think mode. "
            "Give other modalities as sample.conditions."
        )
    given = [(modalities[RGB], Annotation(prompt.image))] if prompt.image else []
    for name, value in conditions.items():
        given.append((modalities[name], modalities[name].parse(value, f"sample.conditions.{name}")))
    given.sort(key=lambda pair: not pair[0].is_image)  # guidance drops the last text
    if worded := [each for each in targets if each.needs_words or each.name == TEXT]:
        if not text:
            raise UserError(f"'{worded[0].name}' needs --prompt: what to look for, or to answer.")
    elif text:
        captions = [each for each in modalities.values() if isinstance(each, TextModality)]
        captions.sort(key=lambda each: (each.name != "caption", each.name == TEXT))
        given.append((captions[0], Annotation(text)))
    if not given and names[0] != TEXT:
        taken = f" --prompt goes to '{worded[0].name}'." if worded else " Or give --prompt."
        raise UserError(
            f"'{names[0]}' needs an input: --image, or sample.conditions.caption.{taken}"
        )
    return Request(given, targets, text)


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
        images = [segment for segment in segments if not isinstance(segment, Text)]
        return History(
            (*self.full, *segments), (*self.without_text, *images), (*self.without_images, *texts)
        )


@dataclass
class Chain:
    runner: Runner
    tasks: TaskPlanner
    maker: SegmentMaker
    decode: Callable[[Tensor, Grid, str], Image]
    rng: np.random.Generator
    seed: int
    """Of its tokens."""
    known: list[tuple[Modality, Annotation]] = field(default_factory=list)
    history: History = field(default_factory=History)
    _contexts: dict[tuple[int, ...], tuple[Segments, KVCache]] = field(default_factory=dict)

    def serve(
        self, request: Request, grid_for: Callable[[Image | None], Grid]
    ) -> Decoding[dict[str, Image | str]]:
        """Each target's parts by name. `grid_for` sizes an image after the first that is known."""
        settings, shown = self.tasks.recipe.sample, dict[str, Image | str]()
        for modality, annotation in request.given:
            self.give(modality, annotation)
        for step, modality in enumerate(request.targets, start=1):
            is_last = step == len(request.targets)
            grid = grid_for(next((each.value for m, each in self.known if m.is_image), None))
            own = settings if is_last else modality.intermediate(settings)
            made = yield from self.generate(modality, request.words, grid, own)
            name = f"{modality.name}-{step}" if modality.name in shown else modality.name
            shown |= {name + end: part for end, part in modality.show(made, self.backdrop).items()}
            if not is_last:
                self.keep(modality, made)
        return shown

    def give(self, modality: Modality, annotation: Annotation) -> None:
        self.history = self.history.given(self.as_condition(modality, annotation))
        self.known.append((modality, annotation))

    def keep(self, modality: Modality, annotation: Annotation) -> None:
        """A result joins as training would give it, without the instruction that asked for it."""
        self.history = self.history.generated(self.as_condition(modality, annotation))
        self.known.append((modality, annotation))

    def generate(
        self, modality: Modality, words: str, grid: Grid, settings: ModusSample
    ) -> Decoding[Annotation]:
        """`words` are the phrase, the category or the question, where it needs any."""
        asked, history = Annotation("", words if modality.needs_words else ""), self.history
        if planned := self.tasks.instruction(Pick(modality, 0, Lengths.of(modality, asked))):
            history = history.given([make_segment(self.maker, modality, asked, planned, self.rng)])
        decoders = _Decoders(self, modality, history, words, grid, settings)
        return asked._replace(value=(yield from modality.generate(decoders)))

    def question(self, text: str) -> list[Segment]:
        """Conversations show their images to the ViT alone."""
        maker, segments = self.maker, list[Segment]()
        for modality, annotation in self.known:
            if modality.is_image:
                sizers = maker.planner.sizers
                sizer = sizers.vit if modality.name == RGB else sizers.vit_condition
                seen = maker.seen(annotation.value, sizer.grid(annotation.value.size))
                segments.append(replace(seen, ids=modality.vocabulary.markers[modality.owner]))
            else:
                segments += self.as_condition(modality, annotation)
        return [*segments, maker.prompt(text)]

    def backdrop(self) -> Image:
        return backdrop_of(self.known)

    def as_condition(self, modality: Modality, annotation: Annotation) -> list[Segment]:
        pick = Pick(modality, 0, Lengths.of(modality, annotation))
        planned = self.tasks.condition([pick], is_kept=lambda _: True)
        return [
            make_segment(self.maker, modality, annotation, each, self.rng) for _, each in planned
        ]

    def read(self, segments: Segments) -> Decoding[KVCache]:
        """Each prefix is run once. The segments are held with it, so that their ids stay theirs."""
        if (key := tuple(map(id, segments))) not in self._contexts:
            before = (yield from self.read(segments[:-1])) if segments else None
            self._contexts[key] = segments, (yield from self.runner.read(segments[-1:], before))
        return self._contexts[key][1]


def backdrop_of(known: Sequence[tuple[Modality, Annotation]] = ()) -> Image:
    """The latest RGB image, or else another, large enough to draw on."""
    images = [each.value for m, each in sorted(known, key=lambda p: p[0].name == RGB) if m.is_image]
    image = images[-1] if images else new("RGB", (_LEAST_SIDE, _LEAST_SIDE))
    zoom = math.ceil(_LEAST_SIDE / max(image.size))
    return image.resize((image.width * zoom, image.height * zoom), Resampling.NEAREST)


@dataclass(frozen=True)
class _Decoders:
    """For one step of a chain. The modality calls the one that suits it."""

    chain: Chain
    modality: Modality
    history: History
    """With the instruction that asks for it."""
    words: str
    grid: Grid
    settings: ModusSample

    @property
    def max_tokens(self) -> int:
        return self.settings.max_tokens

    def answer(self) -> Decoding[str]:
        return self._text_after(self.chain.runner.read(self.chain.question(self.words)))

    def text(self) -> Decoding[str]:
        return self._text_after(self.chain.read(self.history.full))

    def image(self) -> Decoding[Image]:
        chain, history, settings, modality = self.chain, self.history, self.settings, self.modality
        guidance = Guidance.of(settings, has_image=len(history.without_images) < len(history.full))
        if settings.negative_prompt:
            negative = chain.maker.prompt(settings.negative_prompt)
            history = history._replace(without_text=(*history.without_text, negative))
        start = Latents(modality.vocabulary.markers[modality.owner], self.grid, None)
        start = chain.maker.noised(start, 0.0, chain.rng)
        contexts = []
        for segments in history:
            contexts.append((yield from chain.read(segments)))
        rows = yield from sample_latents(
            chain.runner, Contexts(*contexts), start, guidance, settings
        )
        return chain.decode(rows, self.grid, modality.name)

    def codes(
        self, may_follow: Grammar, guided_by: Literal["text", "images"]
    ) -> Decoding[np.ndarray]:
        """The ids between the markers. Guidance steers away from a context without `guided_by`."""
        chain, history, owner = self.chain, self.history, self.modality.owner
        contexts, scale = [(yield from chain.read(history.full))], self.settings.token_guidance
        if scale != 1:
            without = history.without_text if guided_by == "text" else history.without_images
            contexts.append((yield from chain.read(without)))
        places = itertools.count(-1)

        def feed(ids: Sequence[int]) -> Decoding[Tensor]:
            fed = ModalText(
                np.array(ids), "causal", np.array([0]), modality=owner, first_place=next(places)
            )
            replies = yield [chain.runner.request(each, fed) for each in contexts]
            contexts[:] = [reply.cache for reply in replies]
            return torch.lerp(replies[-1].logits, replies[0].logits, scale)

        start, end = self.modality.vocabulary.markers[owner].tolist()
        ids = yield from decode_tokens(feed, [start], [end], self.settings, chain.seed, may_follow)
        return np.array(ids)

    def _text_after(self, reading: Decoding[KVCache]) -> Decoding[str]:
        chain, vocabulary, context = self.chain, self.modality.vocabulary, (yield from reading)
        ids = yield from write_tokens(chain.runner, context, vocabulary, self.settings, chain.seed)
        return vocabulary.decode(ids)
