"""A unified model's data: from a sample to its measures, and then to its segments."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ds_train.data.records.reduced import Picture, StoredPicture
from ds_train.data.samples import Sample
from ds_train.errors import FilteredOut
from ds_train.families.unified.data.documents import Entry, Reader, Role, Task, to_measures
from ds_train.families.unified.data.outline import Drawing, Outliner, View, Words
from ds_train.families.unified.data.segments import Canvas, Grid, Latents, Seen, Segment, Text
from ds_train.families.unified.data.timesteps import draw_time
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.model.network import Branches
from ds_train.families.unified.recipe import PICTURE_COLUMNS, SourceTask, UnifiedRecipe


@dataclass(frozen=True)
class SourceMeasurer:
    recipe: UnifiedRecipe
    vocabulary: Vocabulary
    task: SourceTask
    picture_columns: tuple[str, ...] = PICTURE_COLUMNS

    def measure_key(self) -> str:
        recipe, model = self.recipe, self.recipe.model
        reading = recipe.chat.model_dump(include={"question", "min_ratings", "max_tokens"})
        limits = [model.understanding, model.generation, recipe.data.max_pixels]
        return json.dumps(["unified 2", self.vocabulary.fingerprint, self.task, reading, limits])

    def measure(self, sample: Sample) -> Sequence[int]:
        reader, fields = Reader(sample, self.recipe), list(sample.visit.members)
        entries = reader.entries(task := reader.task(self.task))
        if not self.recipe.model.generation and any(role == Role.DRAWN for role, _ in entries):
            raise FilteredOut("it has an image to draw, but model.generation is off")

        def measured(role: Role, option: str) -> int:
            return len(self.vocabulary.encode(option)) if role.is_text else fields.index(option)

        return to_measures(
            task, [Entry(role, [measured(role, o) for o in options]) for role, options in entries]
        )


@dataclass(frozen=True)
class SegmentMaker:
    outliner: Outliner
    vocabulary: Vocabulary
    branches: Branches
    latent_patch: int

    def encode(self, sample: Sample) -> list[Segment]:
        rng, outliner = sample.visit.rng(), self.outliner
        pieces = outliner.outline(sample.visit, rng)
        entries = Reader(sample, outliner.recipe).entries(Task(sample.visit.measures[0]))

        @cache
        def picture(field: str) -> Picture:
            return StoredPicture(sample.files[field], outliner.recipe.data.reduced_decoding)

        @cache
        def canvas(field: str, grid: Grid) -> Canvas:
            return self.canvas(picture(field), grid, rng)

        segments: list[Segment] = []
        for piece in pieces:
            if isinstance(piece, Words):
                text = entries[piece.entry].options[piece.option]
                if piece.answer is None:
                    segments.append(self.prompt(text))
                else:
                    ids = self.vocabulary.encode(text)
                    segments += outliner.answers.segments(ids, piece.answer, rng)
            elif isinstance(piece, View):
                segments.append(self.seen(picture(piece.field), piece.grid))
            elif isinstance(piece, Drawing):
                clean = Latents(self.vocabulary.image_markers, piece.grid, canvas(*piece[:2]))
                segments.append(
                    self.noised(clean, draw_time(outliner.recipe.flow, rng), rng)
                    if piece.is_target
                    else clean
                )
            else:
                segments.append(piece)
        return segments

    def prompt(self, text: str) -> Text:
        return Text(self.vocabulary.framed(text), self.outliner.answers.mode)

    def seen(self, picture: Picture, grid: Grid) -> Seen:
        return Seen(self.vocabulary.image_markers, self.outliner.sizers.vit.pixels(picture, grid))

    def canvas(self, picture: Picture, grid: Grid, rng: np.random.Generator) -> Canvas:
        sizer, other_pixels = self.outliner.sizers.latents, None
        pixels = sizer.pixels(picture, grid)
        if (vae := self.outliner.recipe.encoders.vae) is None:
            return Canvas(pixels, None)
        shape = (vae.channels, *(side * self.latent_patch for side in grid))
        if isinstance(picture, StoredPicture):
            other = StoredPicture(picture.content, not picture.may_reduce)
            other_pixels = partial(sizer.pixels, other, grid)
        return Canvas(pixels, rng.standard_normal(shape, np.float32), other_pixels=other_pixels)

    def noised(self, clean: Latents, t: float, rng: np.random.Generator) -> Latents:
        noise = rng.standard_normal((math.prod(clean.grid), self.branches.latent_width), np.float32)
        class_noise = rng.standard_normal(self.branches.reg_width, np.float32)
        return replace(clean, mode="noise", t=t, noise=noise, class_noise=class_noise)
