"""Lumina as published, on diffusers' transformer: Gemma and the VAE run at every visit, captions
are padded, and the pooled loss takes a second forward pass."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, Lumina2Transformer2DModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from benchmarks.speed.baselines.loop import DEVICE, Baseline, train
from ds_train.nn.rows import unpatchify


class Batch(NamedTuple):
    pixels: Tensor  # [images, height, width, 3], uint8
    ids: Tensor  # [images, longest caption]
    mask: Tensor
    times: list[Tensor]  # at full size, then pooled: [images]
    noises: list[Tensor]  # likewise, in the shape of the latents


class Lumina(Baseline):
    def __init__(self, family: Any) -> None:
        super().__init__(family)
        encoders, weights = self.recipe.encoders, self.recipe.model.init_from
        self.gemma = AutoModel.from_pretrained(encoders.text.path, dtype=self.dtype).to(DEVICE)
        self.vae = AutoencoderKL.from_pretrained(encoders.vae.path, torch_dtype=self.dtype)
        self.vae.to(DEVICE)
        self.model = Lumina2Transformer2DModel.from_pretrained(weights).to(DEVICE).float()

    def collate(self, examples: list[Any]) -> Batch:
        ids = pad_sequence([torch.tensor(each.text) for each in examples], batch_first=True)
        ids = F.pad(ids, (0, -ids.shape[1] % 8))
        lengths = torch.tensor([len(each.text) for each in examples])
        terms = list(zip(*(each.views for each in examples), strict=True))
        return Batch(
            torch.stack([each.image for each in examples]),
            ids,
            torch.arange(ids.shape[1]) < lengths[:, None],
            [torch.tensor([view.t for view in views]) for views in terms],
            [
                torch.cat([unpatchify(view.noise, 2, *view.grid) for view in views])
                for views in terms
            ],
        )

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        with torch.no_grad():
            states = self.gemma(batch.ids, batch.mask, output_hidden_states=True, use_cache=False)
            captions = states.hidden_states[-2]
            del states
            pixels = (batch.pixels.permute(0, 3, 1, 2) / 127.5 - 1).to(self.dtype)
            mode, config = self.vae.encode(pixels).latent_dist.mode().float(), self.vae.config
            full = ((mode - config.shift_factor) * config.scaling_factor).contiguous()
        errors = []
        terms = zip((full, F.avg_pool2d(full, 4)), batch.times, batch.noises, strict=True)
        for latents, t, noise in terms:
            noisy = torch.lerp(noise, latents, t[:, None, None, None]).to(self.dtype).contiguous()
            velocity = self.model(noisy, t, captions, batch.mask).sample
            errors.append(F.mse_loss(velocity.float(), latents - noise))
        yield sum(errors)


if __name__ == "__main__":
    train(Lumina)
