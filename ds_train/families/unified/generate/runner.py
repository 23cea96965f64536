"""Runs the model on one segment after another. No segment sees a later one, so a KV cache lasts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ds_train.families.unified.data.encoders import Encoded
from ds_train.families.unified.data.packing import Batch, Packer
from ds_train.families.unified.data.segments import Latents, Segment, Text, VitImage
from ds_train.families.unified.model.network import LatentRows
from ds_train.generation.batching import AnyRank, Decoding, alone
from ds_train.generation.kv_cache import CachedAttention, Continuation, KVCache
from ds_train.nn.execution.transfer import to_device


class SegmentRequest(NamedTuple):
    segments: Sequence[Segment]
    continuation: Continuation
    state: tuple[Tensor, Tensor] | None = None
    """Of an image that is being generated: its latents, and its class token."""

    @property
    def tokens(self) -> int:
        return self.continuation.cache.length + self.continuation.length


class Reply(NamedTuple):
    logits: Tensor
    """At the segments' `loss_at`."""
    cache: KVCache
    velocities: Sequence[Tensor]
    """Of a request's `state`. Without a class token, there is one."""


@dataclass(frozen=True)
class Runner:
    """How a decoding reaches the model."""

    packer: Packer
    device: torch.device

    def read(
        self, segments: Sequence[Segment], context: KVCache | None = None
    ) -> Decoding[KVCache]:
        context = context or KVCache()
        for segment in segments:
            ((_, context, _),) = yield [self.request(context, segment)]
        return context

    def request(self, context: KVCache, segment: Segment, keeps: bool = True) -> SegmentRequest:
        extent = self.packer.extent(segment)
        kept = (extent.length, extent.advance) if keeps else (0, 0)
        block_size = 1 if extent.mode == "causal" else None
        return SegmentRequest([segment], Continuation(context, extent.length, block_size, *kept))

    def merged(self, segments: Sequence[Segment]) -> SegmentRequest:
        """A whole sample in which every token sees every other."""
        length = sum(self.packer.extent(segment).length for segment in segments)
        return SegmentRequest(segments, Continuation(KVCache(), length, None, 0, 0))


@dataclass(frozen=True)
class SegmentServer:
    model: nn.Module
    packer: Packer
    prepare: Callable[[Batch], tuple[Batch, Encoded]]
    any_rank: AnyRank = alone

    def __call__(self, requests: Sequence[SegmentRequest]) -> list[Reply]:
        # The VAE's latents come first in a pack, and then those that are being generated.
        order = sorted(range(len(requests)), key=lambda number: requests[number].state is not None)
        replies = dict(zip(order, self._serve([requests[n] for n in order]), strict=True))
        return [replies[number] for number in range(len(requests))]

    def _serve(self, requests: Sequence[SegmentRequest]) -> list[Reply]:
        device = next(self.model.parameters()).device
        continuations = [each.continuation for each in requests]
        positions = [each.cache.position for each in continuations]
        batch = self.packer.pack([each.segments for each in requests], positions)
        batch, encoded = self.prepare(to_device(batch, device))
        kinds = {type(segment) for each in requests for segment in each.segments}
        has_patches, has_latents = self.any_rank([VitImage in kinds, Latents in kinds])
        states = [each.state for each in requests if each.state]
        attention = CachedAttention(continuations, device)
        outputs = self.model(
            batch.stream._replace(labels=None),
            batch.patches if has_patches else None,
            _latent_rows(batch, encoded, states) if has_latents else None,
            attention,
        )
        scored = [sum(len(s.loss_at) for s in r.segments if isinstance(s, Text)) for r in requests]
        velocities = [list[Tensor]() for _ in requests]
        for part, rows in enumerate([outputs.velocity, outputs.class_velocity]):
            if rows is not None and states:
                sizes = [len(state[part]) for state in states]
                pieces = rows[-sum(sizes) :].split(sizes)
                for own, piece in zip(velocities[-len(states) :], pieces, strict=True):
                    own.append(piece)
        return list(map(Reply, outputs.text.split(scored), attention.caches, velocities))


def _latent_rows(batch: Batch, clean: Encoded, states: list[tuple[Tensor, Tensor]]) -> LatentRows:
    images = batch.images
    values = torch.cat([clean.latents, *(latents for latents, _ in states)])
    classes = images.class_noise  # without REG, it has no width
    if classes.numel():
        known = [clean.classes] if len(clean.classes) else []
        classes = torch.cat([*known, *(token for _, token in states)])
    return LatentRows(values, classes, images.t, images.image_of_row, images.places)
