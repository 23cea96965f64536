"""What a model has read so far, as keys and values. No segment sees a later one, so they last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ds_train.data.loader import to_device
from ds_train.families.unified.data.packing import Batch, Packer
from ds_train.families.unified.data.segments import Segment
from ds_train.families.unified.model.encoders import Clean
from ds_train.families.unified.model.network import LatentRows, Outputs
from ds_train.nn.attention.sdpa import attend


@dataclass(frozen=True)
class Context:
    layers: Sequence[tuple[Tensor, Tensor]] = ()
    """Keys and values, each [tokens, heads, head size]."""
    position: int = 0


class _Continuation:
    """Attention for a pack that holds one segment after each of some contexts."""

    def __init__(self, contexts: Sequence[Context], is_causal: bool) -> None:
        self._contexts, self._is_causal = contexts, is_causal
        self.layers: list[tuple[Tensor, Tensor]] = []  # of the first context, with the segment

    def __call__(self, layer: int, *projected: Tensor) -> Tensor:
        outputs = []
        parts = (rows.chunk(len(self._contexts)) for rows in projected)
        for context, query, key, value in zip(self._contexts, *parts, strict=True):
            if context.layers:
                key, value = map(torch.cat, zip(context.layers[layer], (key, value), strict=True))
            if len(self._contexts) == 1:
                self.layers.append((key, value))
            mask = None
            if self._is_causal:
                places = torch.arange(len(key), device=key.device)
                mask = places[-len(query) :, None] >= places
            outputs.append(attend(query[None], key[None], value[None], mask))
        return torch.cat(outputs)


@dataclass(frozen=True)
class Runner:
    """Runs the model on segments, without gradients. Every rank does the same."""

    model: nn.Module
    packer: Packer
    prepare: Callable[[Batch], tuple[Batch, Clean]]

    def read(self, segments: Sequence[Segment], context: Context | None = None) -> Context:
        context = context or Context()
        for segment in segments:
            _, context = self.step(context, segment)
        return context

    def step(self, context: Context, segment: Segment) -> tuple[Tensor, Context]:
        """The logits at the segment's `loss_at`, and the context with the segment."""
        extent = self.packer.extent(segment)
        attention = _Continuation([context], extent.mode == "causal")
        logits = self._logits(self._pack([[segment]], [context.position]), attention)
        return logits, Context(attention.layers, context.position + extent.advance)

    def logits(self, sample: Sequence[Segment]) -> Tensor:
        """Of a whole sample, as training runs it."""
        return self._logits(self._pack([sample], [0]), None)

    def denoiser(
        self, contexts: Sequence[Context], segment: Segment
    ) -> Callable[[Tensor, Tensor, float], Outputs]:
        """Runs a picture's latents and class token, at a time, after each of the contexts."""
        count = len(contexts)
        batch = self._pack([[segment]] * count, [context.position for context in contexts])
        stream, pictures = batch.stream._replace(labels=None), batch.pictures

        def denoise(latents: Tensor, classes: Tensor, t: float) -> Outputs:
            latents, classes = latents.repeat(count, 1), classes.repeat(count, 1)
            times = torch.full_like(pictures.t, t)
            rows = LatentRows(latents, classes, times, pictures.picture_of_row, pictures.places)
            return self.model(stream, None, rows, _Continuation(contexts, is_causal=False))

        return denoise

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _pack(self, samples: Sequence[Sequence[Segment]], positions: Sequence[int]) -> Batch:
        return to_device(self.packer.pack(samples, positions), self.device)

    def _logits(self, batch: Batch, attention: _Continuation | None) -> Tensor:
        batch, clean = self.prepare(batch)
        patches = batch.patches if len(batch.patches.places) else None
        latents = clean.noised(batch.pictures) if len(batch.pictures.t) else None
        return self.model(batch.stream._replace(labels=None), patches, latents, attention).text
