"""A unified model's cache: the VAE's posterior for each image, under a hash of its pixels.

The images stay, for the ViT and the teacher. One that the cache lacks goes through the VAE.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_train.data.encoded import stored_tensors
from ds_train.data.samples import Sample
from ds_train.errors import SkipSample
from ds_train.families.unified.data.encoders import FrozenEncoders
from ds_train.families.unified.data.segments import Latents, Segment, VaeImage
from ds_train.families.unified.data.sizing import Sizer
from ds_train.family import Family
from ds_train.nn.encoders.vae import Vae, vae_fingerprint
from ds_train.recipe.data_schema import Source

# Which of a sample's images a visit shows is a matter of chance, so several are tried.
_MOST_VISITS, _VISITS_WITHOUT_NEWS = 24, 3


def with_posteriors(sample: Sample, segments: list[Segment]) -> list[Segment]:
    if not (stored := stored_tensors(sample)):
        return segments

    @cache
    def filled(canvas: VaeImage) -> VaeImage:
        if (name := _name(canvas.pixels)) not in stored and canvas.other_pixels:
            name = _name(canvas.other_pixels())
        return replace(canvas, posterior=stored.get(name))

    return [
        replace(each, canvas=filled(each.canvas))
        if isinstance(each, Latents) and each.canvas
        else each
        for each in segments
    ]


def _name(pixels: np.ndarray) -> str:
    digest = hashlib.sha256(pixels.tobytes()).hexdigest()[:32]
    return f"posterior/{pixels.shape[1]}x{pixels.shape[0]}/{digest}"


@dataclass(frozen=True)
class UnifiedCacher:
    family: Family[Any]
    sizer: Sizer
    encoders: FrozenEncoders

    def keeps_images(self, source: Source) -> bool:
        return True

    def source_settings(self, source: Source) -> dict[str, str]:
        return {}  # an entry is known by its pixels

    def still_running(self, source: Source) -> list[str]:
        return []

    def settings(self) -> dict[str, str]:
        return {
            "family": "bagel, llada_o or modus",
            "encoders.vae": vae_fingerprint(self.encoders.vae_settings),
            "images.latents": f"{self.sizer.limits} stride={self.sizer.stride}",
        }

    def inputs(self, sample: Sample) -> dict[str, np.ndarray]:
        images: dict[str, np.ndarray] = {}
        last_news, showings = -1, Counter[str]()
        for number in range(_MOST_VISITS):
            visit = sample.visit._replace(entropy=(*sample.visit.entropy, number))
            try:
                self.family.cost(visit)
                segments = self.family.encode(Sample(visit, sample.files))
            except SkipSample:
                segments = []
            shown = (each.canvas for each in segments if isinstance(each, Latents))
            seen = [canvas.pixels for canvas in shown if canvas]
            seen += [pixels[:, ::-1].copy() for pixels in seen if visit.settings.flip]
            found = {_name(pixels): pixels for pixels in seen}
            last_news = number if found.keys() - images.keys() else last_news
            images |= found
            showings.update(found.keys())
            if number - last_news >= _VISITS_WITHOUT_NEWS:
                break
        # Rare ones are left out, as masks in drawn colours would hardly ever be found again.
        return {name: pixels for name, pixels in images.items() if showings[name] > number // 8}

    def outputs(self, inputs: Sequence[dict[str, np.ndarray]]) -> list[dict[str, Tensor]]:
        vae = self.encoders.codec
        assert isinstance(vae, Vae)

        def posterior(pixels: np.ndarray) -> Tensor:
            scaled = torch.tensor(pixels, device=vae.model.device).permute(2, 0, 1) / 127.5 - 1
            return vae.posterior(scaled[None])[0]

        return [{name: posterior(pixels) for name, pixels in each.items()} for each in inputs]
