"""BAGEL's published step: one pack without padding, the VAE at every visit, a dense mask for each
sample, and logits only where there is a label. The network is in unified_model.py."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch import Tensor

from benchmarks.speed.baselines.loop import DEVICE, Baseline, train
from benchmarks.speed.baselines.unified_model import NAMES, Bagel, Layout
from ds_train.families.unified.data.segments import Gap, Latents, Text, VitImage
from ds_train.nn.rows import patchify

CAUSAL, FULL, NOISE = range(3)
MODES = {"causal": CAUSAL, "full": FULL, "noise": NOISE}


class VaeInput(NamedTuple):
    """For the VAE."""

    pixels: Tensor  # [1, 3, height, width], uint8
    posterior_noise: Tensor
    places: Tensor  # [tokens]: rows of the position table
    t: Tensor
    noise: Tensor | None  # [tokens, features], for a target


class Batch(NamedTuple):
    lengths: list[int]
    columns: dict[str, Tensor]
    """Each token's segment, mode and position; each kind's rows in the pack; ids and labels."""
    seen: list[tuple[Tensor, Tensor]]  # for the ViT: patches, and their places
    images: list[VaeInput]


def planes(pixels: np.ndarray) -> Tensor:
    return torch.tensor(pixels).permute(2, 0, 1)[None]


def places_in(grid: tuple[int, int], side: int) -> Tensor:
    return (torch.arange(grid[0])[:, None] * side + torch.arange(grid[1])).flatten()


def dense_mask(segments: Tensor, modes: Tensor, dtype: torch.dtype) -> Tensor:
    keys = torch.arange(length := len(segments), device=segments.device)
    is_own = segments[:, None] == segments
    is_seen = (keys <= keys[:, None]) | (is_own & (modes != CAUSAL))
    is_seen &= is_own | (modes != NOISE)
    # CUDA's kernel copies a mask in every layer unless its rows are aligned.
    mask = torch.zeros(length, length + -length % 16, dtype=dtype, device=segments.device)
    return mask[:, :length].masked_fill_(~is_seen, -torch.inf)


class Unified(Baseline):
    def __init__(self, family: Any) -> None:
        super().__init__(family)
        self.architecture = architecture = family.architecture
        self.vae = AutoencoderKL.from_pretrained(architecture.vae, torch_dtype=self.dtype)
        self.vae.to(DEVICE)
        with DEVICE:
            self.model = Bagel(architecture, family.branches.latent_width)
        self.start_from_our_weights(NAMES)

    def collate(self, examples: list[Any]) -> Batch:
        batch, columns, start = Batch([], {}, [], []), defaultdict(list), 0
        for segments in examples:
            position, first = 0, start
            for number, segment in enumerate(segments):
                if isinstance(segment, Gap):  # a dropped image keeps its position
                    position += 1
                    continue
                length = self._add(segment, start, batch, columns)
                is_text = isinstance(segment, Text)
                columns["segments"].append(np.full(length, number))
                columns["modes"].append(np.full(length, MODES[segment.mode]))
                columns["positions"].append(position + np.arange(length) * is_text)
                position += length if is_text else segment.mode != "noise"
                start += length
            batch.lengths.append(start - first)
        columns["understanding"] = [np.sort(np.concatenate(columns["text"] + columns["patches"]))]
        for name in {*columns, "generation", "targets", "scored", "labels"}:
            joined = np.concatenate([np.empty(0, np.int64), *columns[name]])
            batch.columns[name] = torch.from_numpy(joined)
        return batch

    def _add(self, segment: Any, start: int, batch: Batch, columns: dict[str, list]) -> int:
        """Returns the segment's length."""
        columns["ids"].append(segment.ids)
        if isinstance(segment, Text):
            columns["text"].append(start + np.arange(len(segment.ids)))
            columns["scored"].append(start + segment.loss_at)
            columns["labels"].append(segment.labels)
            return len(segment.ids)
        if isinstance(segment, VitImage):
            size = self.architecture.vision.patch_size
            grid = segment.pixels.shape[0] // size, segment.pixels.shape[1] // size
            places = places_in(grid, self.architecture.vit_grid)
            batch.seen.append((patchify(planes(segment.pixels), size), places))
            kinds = ["patches"]
        else:
            grid = segment.grid
            batch.images.append(self._image(segment))
            kinds = ["generation", "targets"] if segment.mode == "noise" else ["generation"]
        count = math.prod(grid)
        for kind in kinds:
            columns[kind].append(start + 1 + np.arange(count))
        columns["text"].append(start + np.array([0, count + 1]))  # its markers
        return count + 2

    def _image(self, segment: Latents) -> VaeInput:
        return VaeInput(
            planes(segment.canvas.pixels),
            torch.from_numpy(segment.canvas.posterior_noise),
            places_in(segment.grid, self.architecture.latent_grid),
            torch.tensor([1 - segment.t], dtype=torch.float32),
            None if segment.noise is None else torch.from_numpy(segment.noise),
        )

    @torch.no_grad()
    def _latents(self, image: VaeInput) -> Tensor:
        posterior = self.vae.encode((image.pixels / 127.5 - 1).to(self.dtype)).latent_dist
        drawn = posterior.mean.float() + posterior.std.float() * image.posterior_noise
        return patchify((drawn - self.vae.config.shift_factor) * self.vae.config.scaling_factor, 2)

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        model, columns = self.model, batch.columns
        text = model.embed_tokens(columns["ids"])
        x = text.new_zeros(sum(batch.lengths), text.shape[1])
        x[columns["text"]] = text
        if batch.seen:
            patches, places = map(torch.cat, zip(*batch.seen, strict=True))
            pixels, lengths = (patches / 127.5 - 1).to(x.dtype), [len(p) for p, _ in batch.seen]
            x[columns["patches"]] = model.embed_patches(pixels, places, lengths)
        rows, velocities = [], []
        for image in batch.images:
            latents = self._latents(image)
            if image.noise is not None:
                velocities.append(image.noise - latents)
                latents = torch.lerp(latents, image.noise, image.t)
            rows.append(model.embed_latents(latents.to(x.dtype), image.places, image.t))
        if rows:
            x[columns["generation"]] = torch.cat(rows)

        cos, sin = model.rotary(x, columns["positions"][None])
        samples = zip(
            *(columns[n].split(batch.lengths) for n in ("segments", "modes")), strict=True
        )
        masks = [dense_mask(*sample, x.dtype) for sample in samples]
        x = model(
            x, Layout(columns["understanding"], columns["generation"], (cos[0], sin[0]), masks)
        )

        terms = []
        if len(labels := columns["labels"]):
            terms.append(F.cross_entropy(model.lm_head(x[columns["scored"]]).float(), labels))
        if velocities:
            predicted = model.llm2vae(x[columns["targets"]]).float()
            terms.append(F.mse_loss(predicted, torch.cat(velocities)))
        yield sum(terms)


if __name__ == "__main__":
    train(Unified)
