"""Lumina's data: from a sample to an example with its noise, and from examples to a pack."""

import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.data.augmentation.captions import completed_caption, dropout_rate, varied_caption
from ds_train.data.augmentation.images import (
    image_of,
    is_flipped,
    mask_field,
    mask_weights,
    random_place,
    read_mask,
)
from ds_train.data.encoded import stored_tensors
from ds_train.data.planner import whose_turn
from ds_train.data.records.buckets import Size, nearest_bucket
from ds_train.data.records.captions import file_of, find_captions
from ds_train.data.records.images import Place, cover_and_crop, main_image
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.errors import SkipSample, UserError
from ds_train.families.lumina.model import PackIndex, block_flops
from ds_train.families.lumina.recipe import (
    POOLING,
    LuminaRecipe,
    LuminaSource,
    Resolution,
    training_text,
)
from ds_train.families.lumina.text_encoder import Tokens
from ds_train.nn.encoders.cache import digest
from ds_train.nn.rows import patchify
from ds_train.objectives import flow


def latents_name(bucket: Size, is_flipped: bool = False) -> str:
    """In a cache."""
    return f"latents/{bucket[0]}x{bucket[1]}{'/flipped' if is_flipped else ''}"


def mask_name(bucket: Size) -> str:
    return f"mask/{bucket[0]}x{bucket[1]}"


def text_name(tokens: Tokens) -> str:
    return f"text/{hashlib.sha256(np.array(tokens, '<i8').tobytes()).hexdigest()[:32]}"


@dataclass(frozen=True)
class View:
    """One noising of an image: at full size, or pooled."""

    grid: tuple[int, int]  # rows and columns of patches
    t: float
    noise: Tensor  # [patches, features]


class Crop(NamedTuple):
    pixels: Tensor  # [height, width, 3], uint8
    mask: Tensor | None  # [latent rows, latent columns]


@dataclass(frozen=True)
class Example:
    image: Tensor  # [height, width, 3], uint8; from a cache [channels, rows, columns], latents
    text: Tokens
    views: list[View]
    features: Tensor | None = None  # of the text, from a cache
    mask: Tensor | None = None  # [latent rows, latent columns]


class Batch(NamedTuple):
    """The pack holds every image at full size, then, in the same order, every pooled one."""

    buckets: Sequence[Tensor]  # each a stack of `Example.image`
    digests: Sequence[Sequence[Hashable]]  # of each bucket's images, for the encoder cache
    texts: Sequence[Tokens]
    features: Sequence[Tensor | None]  # of each text
    t: Tensor  # [images]
    noise: Tensor  # [patches, features]
    layout: PackIndex
    num_images: int
    places: Tensor  # [images]: where in the pack each of the given examples went
    mask: Tensor | None = None  # [patches, latents of a patch]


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
        field, resolution, bucket = self._place(visit)
        mask_field(visit, field, self.recipe.data.max_pixels)
        if self.caption_files.isdisjoint(visit.members):
            raise SkipSample(f"no caption file ({', '.join(sorted(self.caption_files))})")
        lengths = [rows * columns for rows, columns in self._grids(bucket)]
        work = sum(block_flops(self.shape, length) for length in lengths)
        return Cost(sum(lengths), work, f"{resolution.size} px", f"{bucket[0]}x{bucket[1]}", 1)

    def remarks(self, sample: Sample) -> list[str]:
        settings, limit = self.recipe.captions, self.recipe.encoders.text.max_tokens
        field, captions = self.captions(sample)
        if not any(captions):
            return ["blank"]
        texts = (training_text(settings.system_prompt, field, each) for each in captions)
        is_cut = any(len(self.tokenize(text)) >= limit for text in texts)
        return [f"truncated at encoders.text.max_tokens ({limit:,})"] if is_cut else []

    def encode(self, sample: Sample) -> Example:
        visit, source = sample.visit, sample.visit.settings
        image_field, resolution, bucket = self._place(visit)
        field, caption = self.chosen_caption(sample, rng := visit.rng())
        system_prompt = self.recipe.captions.system_prompt
        is_small = bucket not in self.buckets[self.recipe.data.resolutions.index(resolution)]
        area = math.prod(bucket) if is_small else resolution.size**2
        views = [
            View(
                (rows, columns),
                self._sample_time(rng, resolution, area, pooling),
                torch.from_numpy(rng.standard_normal((rows * columns, self.patch_features), "f4")),
            )
            for pooling, (rows, columns) in zip(self.poolings, self._grids(bucket), strict=True)
        ]
        text = "" if caption is None else training_text(system_prompt, field, caption)
        tokens, stored, flips = self.tokenize(text), stored_tensors(sample), is_flipped(visit)
        features = stored.get(text_name(tokens)) if stored else None
        if stored and features is None and not source.varies_captions:
            raise UserError(f"{visit.shard} was cached with another tokenizer. Make it again.")
        if stored and not source.random_crop:
            image, mask = stored[latents_name(bucket, flips)], stored.get(mask_name(bucket))
        else:
            place = random_place(visit) if source.random_crop else None
            ((image, mask),) = self.crops(sample, image_field, [bucket], place)
            image = image.flip(1) if flips else image
        if mask is not None:
            mask = mask.float().flip(1) if flips else mask.float()
        return Example(image, tokens, views, features, mask)

    def captions(self, sample: Sample) -> tuple[str, list[str]]:
        """Their field, and each with its source's trigger word."""
        field, captions = find_captions(sample.files, self.recipe.captions.fields)
        return field, [completed_caption(each, sample.visit.settings) for each in captions]

    def chosen_caption(self, sample: Sample, rng: np.random.Generator) -> tuple[str, str | None]:
        """These are a visit's first random choices. The caption is None if it is dropped."""
        (field, captions), (choice, dropout) = self.captions(sample), rng.random(2)
        if dropout < dropout_rate(sample.visit, self.recipe.captions.dropout):
            return field, None
        return field, varied_caption(captions[int(choice * len(captions))], sample.visit)

    def crops(
        self, sample: Sample, field: str, buckets: Sequence[Size], place: Place = None
    ) -> Iterator[Crop]:
        data, stride = self.recipe.data, self.cell // self.shape.patch_size
        image = image_of(sample, field, data.reduced_decoding)
        whole_mask = read_mask(sample, field, data.max_pixels)
        for bucket in buckets:
            pixels, mask = np.array(image.cover_and_crop(bucket, place)), None
            if whole_mask:
                latents = bucket[0] // stride, bucket[1] // stride
                mask = torch.tensor(
                    mask_weights(cover_and_crop(whole_mask, bucket, place), latents)
                )
            yield Crop(torch.from_numpy(pixels), mask)

    def bucket(self, visit: Visit, field: str, resolution: int) -> Size:
        """`resolution` is a place in `data.resolutions`."""
        width, height = size = visit.members[field].width, visit.members[field].height
        bucket = nearest_bucket(size, self.buckets[resolution])
        if visit.settings.upscale or (width >= bucket[0] and height >= bucket[1]):
            return bucket
        unit = self.cell * (POOLING if self.recipe.has_pooled_buckets else 1)
        if min(*size, *bucket) < unit:
            raise SkipSample(f"its {width}x{height} image has a side below {unit} pixels")
        return min(width, bucket[0]) // unit * unit, min(height, bucket[1]) // unit * unit

    def resolutions_of(self, source: LuminaSource) -> list[int]:
        """Their places in `data.resolutions`."""
        resolutions = enumerate(self.recipe.data.resolutions)
        return [number for number, each in resolutions if source.resolution in (None, each.size)]

    def collate(self, examples: Sequence[Example]) -> Batch:
        # Neighbours of one size share a call to the VAE, and those of one length to attention.
        sizes = [(_kind(example.image), len(example.text)) for example in examples]
        order = sorted(range(len(examples)), key=sizes.__getitem__)
        examples = [examples[number] for number in order]
        texts, text_of_image = self._texts([example.text for example in examples])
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
                text_of_image * len(self.poolings),
                [view.grid for view in views],
            ),
            num_images=len(examples),
            places=torch.tensor(order, dtype=torch.long).argsort(),
            mask=flow.packed_masks(
                [self._patched(e.mask, pooling) for pooling in self.poolings for e in examples],
                [len(view.noise) for view in views],
            ),
        )

    def _texts(self, of_images: list[Tokens]) -> tuple[list[Tokens], list[int]]:
        """Images share an equal text, unless each has its own LoRA dropout."""
        if self.recipe.lora and self.recipe.lora.dropout:
            return of_images, list(range(len(of_images)))
        texts = sorted(dict.fromkeys(of_images), key=len)
        numbers = {text: number for number, text in enumerate(texts)}
        return texts, [numbers[text] for text in of_images]

    def _patched(self, mask: Tensor | None, pooling: int) -> Tensor | None:
        if mask is None:
            return None
        return patchify(F.avg_pool2d(mask[None, None], pooling), self.shape.patch_size)

    def _place(self, visit: Visit) -> tuple[str, Resolution, Size]:
        field = main_image(visit.members, self.recipe.data.max_pixels)
        if visit.settings.resolution:
            own = self.resolutions_of(visit.settings)
            number = own[whose_turn([self.shares[each] for each in own], visit.turn)]
        else:
            number = whose_turn(self.shares, visit.turn)
        return field, self.recipe.data.resolutions[number], self.bucket(visit, field, number)

    def _grids(self, bucket: Size) -> list[tuple[int, int]]:
        cells = [self.cell * pooling for pooling in self.poolings]
        return [(bucket[1] // cell, bucket[0] // cell) for cell in cells]

    def _sample_time(
        self, rng: np.random.Generator, resolution: Resolution, area: int, pooling: int
    ) -> float:
        settings = self.recipe.flow
        if settings.timesteps == "lognorm":
            t = flow.sample_logit_normal(rng)
        else:
            t = rng.uniform(*settings.uniform_range)
        num_tokens = area / self.cell**2
        if pooling > 1 and settings.pooled_shift == "own":
            return flow.shift_time(t, flow.shift_for_length(num_tokens / pooling**2))
        return flow.shift_time(t, resolution.shift or flow.shift_for_length(num_tokens))


def _kind(image: Tensor) -> tuple[int, ...]:
    return image.is_floating_point(), *image.shape
