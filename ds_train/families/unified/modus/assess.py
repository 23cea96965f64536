"""Validation by generating: a sample's target is generated from its conditions, and scored."""

import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from ds_train.checkpoint.migrate import MOVED_FUNCTIONS
from ds_train.checkpoint.weights import open_weight_file
from ds_train.data.records.images import decode_image
from ds_train.data.samples import Sample
from ds_train.errors import SkipSample, UserError, first_line
from ds_train.families.unified.modus.data import read_picks
from ds_train.families.unified.modus.generate import Chain, backdrop_of
from ds_train.families.unified.modus.modalities.base import Annotation, Modality
from ds_train.families.unified.modus.modalities.plain import CodeModality
from ds_train.family import Assessment
from ds_train.generation.batching import Decoding
from ds_train.processes import look_in_working_folder

_SHOWN_SIDE = 384  # of the images on a validation grid
Decoder = Callable[[np.ndarray], object]  # [length] codes -> [vectors, width], or one vector


def open_decoder(modality: Modality, location: str) -> Decoder:
    key = f"validation.decoders.{modality.name}"
    if Path(location).is_file():
        tables = list(open_weight_file(Path(location)).values())
        if [(len(t.shape), *t.shape[:1]) for t in tables] != [(2, modality.settings.codes)]:
            raise UserError(
                f"{key}: {location} should hold one [{modality.settings.codes}, width] tensor."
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
        _vectors(decoder, np.zeros(modality.settings.length or 0, np.int64))
    except Exception as error:
        raise UserError(
            f"{key}: {location} should take a NumPy array of codes and return vectors: "
            f"{first_line(error)}"
        ) from None
    return decoder


def _vectors(decoder: Decoder, codes: np.ndarray) -> torch.Tensor:
    return torch.as_tensor(decoder(codes)).float()


class Generated(NamedTuple):
    target: Modality
    made: Annotation
    truth: Annotation


def generate_target(sample: Sample, chain: Chain) -> Decoding[Generated]:
    """From the conditions that training would give it, which are then the chain's `known`."""
    rng = sample.visit.rng()
    picks = [pick for each in chain.tasks.choose(sample.visit, rng) for pick in each]
    *given, ((target, _, lengths), truth) = read_picks(sample, picks, decode_image, rng).items()
    for (modality, _, _), annotation in given:
        chain.give(modality, annotation)
    grid = chain.maker.planner.sizers.latents.grid(lengths.size) if target.is_image else (0, 0)
    made = yield from chain.generate(target, truth.words, grid, chain.tasks.recipe.sample)
    return Generated(target, made, truth)


def assess(
    sample: Sample, chain: Chain, decoders: Mapping[str, Decoder]
) -> Decoding[Assessment | SkipSample]:
    try:
        target, made, truth = yield from generate_target(sample, chain)
    except SkipSample as reason:
        return reason
    visit, shown = sample.visit, dict[str, Image.Image | str]()
    for number, (modality, annotation) in enumerate(chain.known, start=1):
        *_, part = modality.show(annotation, backdrop_of).values()
        shown[f"{visit.key}: given {number}, {modality.name}"] = part
    for caption, annotation in (("expected", truth), ("generated", made)):
        *_, part = target.show(annotation, chain.backdrop).values()
        shown[f"{visit.key}: {caption} {target.name} {truth.words}".strip()] = part
    for caption, part in shown.items():
        if isinstance(part, Image.Image) and max(part.size) > _SHOWN_SIDE:
            shown[caption] = ImageOps.contain(part, (_SHOWN_SIDE, _SHOWN_SIDE))

    scores = score(target, made.value, truth.value, decoders.get(target.name))
    return Assessment({f"{target.name}/{name}": value for name, value in scores.items()}, shown)


def score(modality: Modality, made: Any, true: Any, decoder: Decoder | None) -> dict[str, float]:
    scores = {modality.figure: float(modality.score(made, true))}
    if decoder and isinstance(modality, CodeModality):
        first, second = (_vectors(decoder, modality.codes(ids)) for ids in (made, true))
        scores["cosine"] = float(torch.cosine_similarity(first, second, dim=-1).mean())
    return scores
