"""Lumina's data: from a sample to an example with its noise, and from examples to a pack."""

import hashlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.data.encoded import stored_tensors
from ds_train.data.planner import whose_turn
from ds_train.data.records.buckets import Size, nearest_bucket
from ds_train.data.records.captions import file_of, find_captions
from ds_train.data.records.images import main_image
from ds_train.data.records.reduced import LazyImage
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.errors import SkipSample, UserError
from ds_train.families.lumina.model import PackIndex, block_flops
from ds_train.families.lumina.recipe import POOLING, LuminaRecipe, Resolution, training_text
from ds_train.families.lumina.text_encoder import Tokens
from ds_train.nn.encoders.cache import digest
from ds_train.objectives import flow


def latents_name(bucket: Size) -> str:
    """In a cache."""
    return f"latents/{bucket[0]}x{bucket[1]}"


def text_name(tokens: Tokens) -> str:
    return f"text/{hashlib.sha256(np.array(tokens, '<i8').tobytes()).hexdigest()[:32]}"


@dataclass(frozen=True)
class View:
    """One noising of an image: at full size, or pooled."""

    grid: tuple[int, int]  # rows and columns of patches
    t: float
    noise: Tensor  # [patches, features]


@dataclass(frozen=True)
class Example:
    image: Tensor  # [height, width, 3], uint8; from a cache [channels, rows, columns], latents
    text: Tokens
    views: list[View]
    features: Tensor | None = None  # of the text, from a cache


class Batch(NamedTuple):
    """The pack holds every image at full size, then, in the same order, every pooled one."""

    buckets: Sequence[Tensor]  # each a stack of `Example.image`
    digests: Sequence[Sequence[Hashable]]  # of each bucket's images, for the encoder cache
    texts: Sequence[Tokens]  # the distinct ones
    features: Sequence[Tensor | None]  # of each text
    t: Tensor  # [images]
    noise: Tensor  # [patches, features]
    layout: PackIndex
    num_images: int
    places: Tensor  # [images]: where in the pack each of the given examples went


class BatchMaker:
    def __init__(self, recipe: LuminaRecipe, tokenize: Callable[[str], Tokens]) -> None:
        self.recipe = recipe
        self.tokenize = tokenize
        self.shape = recipe.model.architecture()
        self.cell = recipe.patch_pixels
        self.patch_features = self.shape.patch_size**2 * recipe.latent_channels
        self.poolings = (1, POOLING) if recipe.flow.pooled_weight else (1,)
        self.shares = [resolution.share for resolution in recipe.data.resolutions]
        self.buckets = [recipe.buckets(resolution) for resolution in recipe.data.resolutions]
        self.caption_files = {file_of(field) for field in recipe.captions.fields}

    def cost(self, visit: Visit) -> Cost:
        _, resolution, bucket = self._place(visit)
        if self.caption_files.isdisjoint(visit.members):
            raise SkipSample(f"no caption file ({', '.join(sorted(self.caption_files))})")
        lengths = [rows * columns for rows, columns in self._grids(bucket)]
        work = sum(block_flops(self.shape, length) for length in lengths)
        return Cost(sum(lengths), work, f"{resolution.size} px", f"{bucket[0]}x{bucket[1]}", 1)

    def remarks(self, sample: Sample) -> list[str]:
        settings, limit = self.recipe.captions, self.recipe.encoders.text.max_tokens
        field, captions = find_captions(sample.files, settings.fields)
        if not any(captions):
            return ["blank"]
        texts = (training_text(settings.system_prompt, field, each) for each in captions)
        is_cut = any(len(self.tokenize(text)) >= limit for text in texts)
        return [f"truncated at encoders.text.max_tokens ({limit:,})"] if is_cut else []

    def encode(self, sample: Sample) -> Example:
        image_field, resolution, bucket = self._place(sample.visit)
        settings = self.recipe.captions
        field, captions = find_captions(sample.files, settings.fields)

        rng = sample.visit.rng()
        choice, dropout = rng.random(2)
        text = training_text(settings.system_prompt, field, captions[int(choice * len(captions))])
        views = [
            View(
                (rows, columns),
                self._sample_time(rng, resolution, pooling),
                torch.from_numpy(rng.standard_normal((rows * columns, self.patch_features), "f4")),
            )
            for pooling, (rows, columns) in zip(self.poolings, self._grids(bucket), strict=True)
        ]
        tokens = self.tokenize("" if dropout < settings.dropout else text)
        if not (stored := stored_tensors(sample)):
            image = LazyImage(sample.files[image_field], self.recipe.data.reduced_decoding)
            pixels = np.array(image.cover_and_crop(bucket))
            return Example(torch.from_numpy(pixels), tokens, views)
        if (features := stored.get(text_name(tokens))) is None:
            raise UserError(
                f"{sample.visit.shard} was cached with another tokenizer. Make the cache again."
            )
        return Example(stored[latents_name(bucket)], tokens, views, features)

    def collate(self, examples: Sequence[Example]) -> Batch:
        # Neighbours of one size share a call to the VAE, and those of one length to attention.
        sizes = [(_kind(example.image), len(example.text)) for example in examples]
        order = sorted(range(len(examples)), key=sizes.__getitem__)
        examples = [examples[number] for number in order]
        texts = sorted(dict.fromkeys(example.text for example in examples), key=len)
        text_numbers = {text: number for number, text in enumerate(texts)}
        views = [example.views[n] for n in range(len(self.poolings)) for example in examples]
        by_bucket = itertools.groupby((example.image for example in examples), key=_kind)
        features = {e.text: e.features for e in examples if e.features is not None}
        buckets = [torch.stack(list(images)) for _, images in by_bucket]
        return Batch(
            buckets=buckets,
            digests=[[] if b.is_floating_point() else [*map(digest, b.numpy())] for b in buckets],
            texts=texts,
            features=[features.get(text) for text in texts],
            t=torch.tensor([view.t for view in views], dtype=torch.float32),
            noise=torch.cat([torch.empty(0, self.patch_features), *(v.noise for v in views)]),
            layout=PackIndex.of(
                [len(text) for text in texts],
                [text_numbers[example.text] for example in examples] * len(self.poolings),
                [view.grid for view in views],
            ),
            num_images=len(examples),
            places=torch.tensor(order, dtype=torch.long).argsort(),
        )

    def _place(self, visit: Visit) -> tuple[str, Resolution, Size]:
        field = main_image(visit.members, self.recipe.data.max_pixels)
        size = visit.members[field].width, visit.members[field].height
        number = whose_turn(self.shares, visit.turn)
        return (
            field,
            self.recipe.data.resolutions[number],
            nearest_bucket(size, self.buckets[number]),
        )

    def _grids(self, bucket: Size) -> list[tuple[int, int]]:
        cells = [self.cell * pooling for pooling in self.poolings]
        return [(bucket[1] // cell, bucket[0] // cell) for cell in cells]

    def _sample_time(self, rng: np.random.Generator, resolution: Resolution, pooling: int) -> float:
        settings = self.recipe.flow
        if settings.timesteps == "lognorm":
            t = flow.sample_logit_normal(rng)
        else:
            t = rng.uniform(*settings.uniform_range)
        num_tokens = (resolution.size / self.cell) ** 2
        if pooling > 1 and settings.pooled_shift == "own":
            return flow.shift_time(t, flow.shift_for_length(num_tokens / pooling**2))
        return flow.shift_time(t, resolution.shift or flow.shift_for_length(num_tokens))


def _kind(image: Tensor) -> tuple[int, ...]:
    return image.is_floating_point(), *image.shape
