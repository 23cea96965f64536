"""Runs the model on one segment after another. No segment sees a later one, so a KV cache lasts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ds_train.families.unified.data.encoders import Encoded
from ds_train.families.unified.data.packing import Batch, Packer
from ds_train.families.unified.data.segments import Segment
from ds_train.families.unified.model.network import LatentRows, Outputs
from ds_train.generation.kv_cache import CachedAttention, KVCache
from ds_train.nn.execution.transfer import to_device


@dataclass(frozen=True)
class Runner:
    """Runs the model on segments, without gradients. Every rank does the same."""

    model: nn.Module
    packer: Packer
    prepare: Callable[[Batch], tuple[Batch, Encoded]]

    def read(self, segments: Sequence[Segment], context: KVCache | None = None) -> KVCache:
        context = context or KVCache()
        for segment in segments:
            _, context = self.step(context, segment)
        return context

    def step(self, context: KVCache, segment: Segment) -> tuple[Tensor, KVCache]:
        """The logits at the segment's `loss_at`, and the context with the segment."""
        extent = self.packer.extent(segment)
        attention = CachedAttention([context], block_size=1 if extent.mode == "causal" else None)
        logits = self._logits(self._pack([[segment]], [context.position]), attention)
        return logits, attention.extended(extent.advance)

    def logits(self, sample: Sequence[Segment]) -> Tensor:
        """Of a whole sample, as training runs it."""
        return self._logits(self._pack([sample], [0]), None)

    def denoiser(
        self, contexts: Sequence[KVCache], segment: Segment
    ) -> Callable[[Tensor, Tensor, float], Outputs]:
        """Runs an image's latents and class token, at a time, after each of the contexts."""
        count = len(contexts)
        batch = self._pack([[segment]] * count, [context.position for context in contexts])
        stream, images = batch.stream._replace(labels=None), batch.images

        def denoise(latents: Tensor, classes: Tensor, t: float) -> Outputs:
            latents, classes = latents.repeat(count, 1), classes.repeat(count, 1)
            times = torch.full_like(images.t, t)
            rows = LatentRows(latents, classes, times, images.image_of_row, images.places)
            return self.model(stream, None, rows, CachedAttention(contexts, block_size=None))

        return denoise

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _pack(self, samples: Sequence[Sequence[Segment]], positions: Sequence[int]) -> Batch:
        return to_device(self.packer.pack(samples, positions), self.device)

    def _logits(self, batch: Batch, attention: CachedAttention | None) -> Tensor:
        batch, encoded = self.prepare(batch)
        patches = batch.patches if len(batch.patches.places) else None
        latents = encoded.noised(batch.images) if len(batch.images.t) else None
        return self.model(batch.stream._replace(labels=None), patches, latents, attention).text
