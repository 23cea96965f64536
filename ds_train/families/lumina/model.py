"""Lumina's diffusion transformer, over packed images of any sizes.

Parameters have the names of the published checkpoints. The model is written out because diffusers'
takes one image size per batch, pads captions and loops over samples.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_train.families.lumina.architecture import Architecture
from ds_train.nn.attention.packed import packed_attention
from ds_train.nn.attention.patterns import Segments
from ds_train.nn.layers import RMSNorm
from ds_train.nn.rows import take_rows

TIME_FEATURES = 256
ROPE_THETA = 10_000.0


class PackIndex(NamedTuple):
    """Where each token of a pack lies. Worked out on the host, so the forward pass only gathers.

    A pack has three streams: captions, patches, and the joint one of [caption, image] pairs.
    Images may share a caption, which is then embedded and refined once.
    """

    captions: Segments
    images: Segments
    joint: Segments
    caption_positions: Tensor
    """[caption tokens, 3]: (index, 0, 0)."""
    patch_positions: Tensor
    """[patches, 3]: (caption length, row, column)."""
    image_of_patch: Tensor
    """[patches]."""
    image_of_token: Tensor
    """[joint tokens]."""
    joint_sources: Tensor
    """[joint tokens]: each one's row in the caption tokens followed by the patches."""
    patches_in_joint: Tensor
    """[patches]: each one's row in the joint stream."""

    @classmethod
    def of(
        cls,
        caption_lengths: Sequence[int],
        caption_of_image: Sequence[int],
        grids: Sequence[tuple[int, int]],
    ) -> "PackIndex":
        """`grids` holds each image's rows and columns of patches."""
        lengths = np.array(caption_lengths, np.int64)
        captions = np.array(caption_of_image, np.int64)
        rows, columns = np.array(grids, np.int64).reshape(-1, 2).T
        num_text, num_patches = lengths[captions], rows * columns  # [images]

        _, word = _enumerate_rows(lengths)
        image_of_patch, patch = _enumerate_rows(num_patches)
        image_of_token, token = _enumerate_rows(num_text + num_patches)
        is_patch = token >= num_text[image_of_token]
        sources = _starts(lengths)[captions][image_of_token] + token
        sources[is_patch] = lengths.sum() + np.arange(len(patch))
        row, column = np.divmod(patch, columns[image_of_patch])
        return cls(
            Segments.of(lengths.tolist()),
            Segments.of(num_patches.tolist()),
            Segments.of((num_text + num_patches).tolist()),
            torch.from_numpy(np.stack([word, 0 * word, 0 * word], axis=1)),
            torch.from_numpy(np.stack([num_text[image_of_patch], row, column], axis=1)),
            torch.from_numpy(image_of_patch),
            torch.from_numpy(image_of_token),
            torch.from_numpy(sources),
            torch.from_numpy(np.flatnonzero(is_patch)),
        )


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def _enumerate_rows(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sequences laid end to end: each row's sequence, and its place within it."""
    sequence = np.arange(len(lengths)).repeat(lengths)
    return sequence, np.arange(len(sequence)) - _starts(lengths)[sequence]


class Stream(NamedTuple):
    """What a block needs to know about the rows that it is given."""

    segments: Segments
    rotations: Tensor  # [tokens, 1, head_dim / 2, (cosine, sine)]
    image_of_row: Tensor | None = None  # [tokens]


def frequencies(count: int, device: torch.device) -> Tensor:
    return ROPE_THETA ** -(torch.arange(count, device=device, dtype=torch.float32) / count)


def rotate(x: Tensor, rotations: Tensor) -> Tensor:
    pairs = x.float().unflatten(2, (x.shape[2] // 2, 2))
    if torch.compiler.is_compiling():  # it cannot fuse complex numbers, which are faster without it
        (a, b), (cos, sin) = pairs.unbind(3), rotations.unbind(3)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=3)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotations))
    return turned.flatten(2).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.head_dim = shape.head_dim
        self.qkv = nn.Linear(shape.width, sum(self.heads) * shape.head_dim, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)
        self.q_norm, self.k_norm = (
            RMSNorm(shape.head_dim, shape.qk_norm_eps) if shape.qk_norm else nn.Identity()
            for _ in range(2)
        )

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        heads = self.qkv(x).unflatten(1, (sum(self.heads), self.head_dim))
        query, key, value = heads.split(self.heads, dim=1)  # [tokens, heads, head_dim]
        query = rotate(self.q_norm(query), stream.rotations)
        key = rotate(self.k_norm(key), stream.rotations)
        return self.out(packed_attention(query, key, value, stream.segments).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.w1 = nn.Linear(shape.width, shape.ffn_width, bias=False)
        self.w2 = nn.Linear(shape.ffn_width, shape.width, bias=False)
        self.w3 = nn.Linear(shape.width, shape.ffn_width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


def modulation(shape: Architecture, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.SiLU(), nn.Linear(min(shape.width, 1024), outputs * shape.width))


class Block(nn.Module):
    def __init__(self, shape: Architecture, modulated: bool) -> None:
        super().__init__()
        self.attention = Attention(shape)
        self.feed_forward = FeedForward(shape)
        self.attention_norm1, self.attention_norm2, self.ffn_norm1, self.ffn_norm2 = (
            RMSNorm(shape.width, shape.norm_eps) for _ in range(4)
        )
        if modulated:
            self.adaLN_modulation = modulation(shape, 4)

    def forward(self, x: Tensor, stream: Stream, time: Tensor | None = None) -> Tensor:
        """x: [tokens, width]; time: [images, time width], for a modulated block."""
        if stream.image_of_row is None:
            x = x + self.attention_norm2(self.attention(self.attention_norm1(x), stream))
            return x + self.ffn_norm2(self.feed_forward(self.ffn_norm1(x)))

        rows = stream.image_of_row
        scale, gate, ffn_scale, ffn_gate = self.adaLN_modulation(time).chunk(4, dim=1)
        update = self.attention(self.attention_norm1(x) * take_rows(1 + scale, rows), stream)
        x = x + take_rows(gate.tanh(), rows) * self.attention_norm2(update)
        update = self.feed_forward(self.ffn_norm1(x) * take_rows(1 + ffn_scale, rows))
        return x + take_rows(ffn_gate.tanh(), rows) * self.ffn_norm2(update)


class TimeEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width)
        )

    def forward(self, t: Tensor, dtype: torch.dtype) -> Tensor:
        angles = t[:, None].float() * frequencies(TIME_FEATURES // 2, t.device)
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype))


class FinalLayer(nn.Module):
    def __init__(self, shape: Architecture, patch_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(shape.width, patch_features)
        self.adaLN_modulation = modulation(shape, 1)

    def forward(self, x: Tensor, time: Tensor, image_of_row: Tensor) -> Tensor:
        scale = take_rows(1 + self.adaLN_modulation(time), image_of_row)
        return self.linear(F.layer_norm(x, x.shape[1:], eps=1e-6) * scale)


class NextDiT(nn.Module):
    def __init__(self, shape: Architecture, channels: int, caption_width: int) -> None:
        super().__init__()
        self.rope_dims = shape.rope_dims
        patch_features = shape.patch_size**2 * channels

        def blocks(count: int, modulated: bool) -> nn.ModuleList:
            return nn.ModuleList(Block(shape, modulated) for _ in range(count))

        self.t_embedder = TimeEmbedder(min(shape.width, 1024))
        self.cap_embedder = nn.Sequential(
            RMSNorm(caption_width, shape.norm_eps), nn.Linear(caption_width, shape.width)
        )
        self.context_refiner = blocks(shape.refiner_layers, modulated=False)
        self.x_embedder = nn.Linear(patch_features, shape.width)
        self.noise_refiner = blocks(shape.refiner_layers, modulated=True)
        self.layers = blocks(shape.layers, modulated=True)
        self.final_layer = FinalLayer(shape, patch_features)

    def forward(self, patches: Tensor, t: Tensor, captions: Tensor, layout: PackIndex) -> Tensor:
        """The velocity, in the shape of `patches`.

        patches: [patches, features]; t: [images]; captions: [caption tokens, caption width].
        """
        dtype = next(self.parameters()).dtype
        time = self.t_embedder(t, dtype)

        text = self.cap_embedder(captions.to(dtype))
        text_stream = Stream(layout.captions, self.rotations(layout.caption_positions))
        for block in self.context_refiner:
            text = block(text, text_stream)

        image = self.x_embedder(patches.to(dtype))
        rotations = self.rotations(layout.patch_positions)
        image_stream = Stream(layout.images, rotations, layout.image_of_patch)
        for block in self.noise_refiner:
            image = block(image, image_stream, time)

        joint = take_rows(torch.cat([text, image]), layout.joint_sources)
        rotations = torch.cat([text_stream.rotations, rotations])[layout.joint_sources]
        joint_stream = Stream(layout.joint, rotations, layout.image_of_token)
        for block in self.layers:
            joint = block(joint, joint_stream, time)

        image = joint.index_select(0, layout.patches_in_joint)
        return self.final_layer(image, time, layout.image_of_patch)

    def rotations(self, positions: Tensor) -> Tensor:
        """[tokens, 3] -> [tokens, 1, head_dim / 2, 2]: each axis turns its own channel pairs."""
        per_axis = [
            position[:, None, None] * frequencies(dim // 2, positions.device)
            for position, dim in zip(positions.unbind(1), self.rope_dims, strict=True)
        ]
        angles = torch.cat(per_axis, dim=2)
        return torch.stack([angles.cos(), angles.sin()], dim=3)


def initial_value(name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    value = torch.empty(shape, dtype=torch.float32)
    if name.endswith("bias") or "adaLN_modulation" in name or name.startswith("final_layer"):
        return value.zero_()
    if len(shape) == 1:  # a norm's gain
        return value.fill_(1.0)
    if name.startswith(("t_embedder", "cap_embedder")):
        return value.normal_(std=0.02, generator=rng)
    xavier_bound = math.sqrt(6 / sum(shape))
    return value.uniform_(-xavier_bound, xavier_bound, generator=rng)


def block_flops(shape: Architecture, length: int) -> float:
    """One block on one sequence, forward and backward: its matmuls and its attention."""
    weights = shape.width * (2 * (shape.width + shape.kv_heads * shape.head_dim))
    weights += 3 * shape.width * shape.ffn_width
    return 6.0 * weights * length + 12.0 * shape.width * length**2


def pack_flops(shape: Architecture, layout: PackIndex) -> float:
    streams = (
        (layout.captions, shape.refiner_layers),
        (layout.images, shape.refiner_layers),
        (layout.joint, shape.layers),
    )
    return sum(
        layers * count * block_flops(shape, length)
        for segments, layers in streams
        for count, length in segments.runs
    )
