"""The unified network. Its parameters have the names of the published checkpoints.

The published weights take a noise level, and predict a velocity toward the noise. The network
converts both, so that time runs from noise to data here as everywhere in ds_train.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_train.families.unified.model.architecture import Architecture
from ds_train.families.unified.model.experts import LanguageModel, Routing
from ds_train.families.unified.model.vit import Patches, Vit
from ds_train.nn import layers
from ds_train.nn.attention.packed import packed_attention
from ds_train.nn.attention.patterns import Visibility
from ds_train.nn.cross_entropy import Head, Scores
from ds_train.nn.decoder import Attend, DecoderShape
from ds_train.nn.rows import Permutation, take_rows

TIME_FEATURES = 256


@dataclass(frozen=True)
class Branches:
    """What a run switches on. A width of 0 is off."""

    understanding: bool
    latent_width: int
    repa_width: int = 0
    repa_layer: int | None = None
    reg_width: int = 0
    cuts_understanding: bool = False


class Stream(NamedTuple):
    """A pack's rows are its ids, its ViT patches, its latents, and then their class tokens."""

    ids: Tensor  # [text and markers]
    positions: Tensor  # [tokens], in attention's order
    to_attention: Permutation
    visibility: Visibility
    outputs: Tensor
    """The rows of `ids` whose logits are wanted. No others reach the head."""
    labels: Tensor | None
    """[outputs]. With None, the model returns logits instead of scores."""
    tags: Any = None
    """What a family adds to the rows."""


class LatentRows(NamedTuple):
    values: Tensor  # [latents, features], with their noise
    classes: Tensor  # [images, teacher's width] under REG, with their noise
    t: Tensor  # [images], from noise at 0 to clean at 1
    image_of_row: Tensor  # [latents]
    places: Tensor  # [latents]: rows of the position table


class Outputs(NamedTuple):
    text: Scores | Tensor
    velocity: Tensor | None = None  # [latents, features]
    class_velocity: Tensor | None = None  # [images, teacher's width]
    aligned: Tensor | None = None  # [latents and class tokens, teacher's width]


def waves(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[rows] -> sines and cosines, each [rows, count]."""
    frequencies = 10_000.0 ** -(torch.arange(count, device=values.device).to(values) / count)
    angles = values[:, None] * frequencies
    return angles.sin(), angles.cos()


def position_table(grid: int, width: int) -> Tensor:
    places = torch.arange(grid**2)
    columns, rows = (waves(at.double(), width // 4) for at in (places % grid, places // grid))
    return torch.cat([*columns, *rows], dim=1).float()


class FixedPositions(nn.Module):
    """A frozen parameter, so that ZeRO partitions it and a checkpoint's own values are used."""

    def __init__(self, grid: int, width: int) -> None:
        super().__init__()
        self.pos_embed = nn.Parameter(torch.empty(grid**2, width), requires_grad=False)

    def forward(self, places: Tensor) -> Tensor:
        return self.pos_embed[places]


class Connector(nn.Module):
    def __init__(self, vit_width: int, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(vit_width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(nn.functional.gelu(self.fc1(x), approximate="tanh"))


def _mlp(*widths: int) -> nn.Sequential:
    linears = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*[part for linear in linears for part in (linear, nn.SiLU())][:-1])


class UnifiedNetwork(nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        shape: DecoderShape,
        branches: Branches,
        head: Callable[[int, int], nn.Module] = Head,
    ) -> None:
        super().__init__()
        self.shape, self.branches = shape, branches
        width = shape.config.hidden_size
        if not branches.latent_width:
            architecture = replace(architecture, experts="dense")
        self.language_model = LanguageModel(
            architecture, shape, head(width, shape.config.vocab_size)
        )
        if branches.understanding:
            self.vit_model = nn.ModuleDict({"vision_model": Vit(architecture)})
            self.connector = Connector(architecture.vision.hidden_size, width)
            self.vit_pos_embed = FixedPositions(architecture.vit_grid, width)
        if branches.latent_width:
            self.vae2llm = nn.Linear(branches.latent_width, width)
            self.llm2vae = nn.Linear(width, branches.latent_width)
            self.time_embedder = nn.ModuleDict({"mlp": _mlp(TIME_FEATURES, width, width)})
            self.latent_pos_embed = FixedPositions(architecture.latent_grid, width)
        if branches.repa_width:
            self.repa_mlp = _mlp(width, 2 * width, 2 * width, branches.repa_width)
        if branches.reg_width:
            self.reg_input_mlp = nn.Linear(branches.reg_width, width)
            self.reg_output_mlp = nn.Linear(width, branches.reg_width)

    def forward(
        self,
        stream: Stream,
        patches: Patches | None,
        latents: LatentRows | None,
        attend: Attend | None = None,
    ) -> Outputs:
        """A branch whose input is None is not called, so every rank must pass None together.

        `attend` takes the place of the stream's own attention, to look at cached tokens.
        """
        rows = [self.embed_ids(stream)]
        dtype = rows[0].dtype
        if patches is not None:
            rows.append(self._embed_patches(patches._replace(pixels=patches.pixels.to(dtype))))
        num_understanding = sum(map(len, rows))
        if latents is not None:
            rows += self._embed_latents(latents, dtype)
        hidden = torch.cat(rows)

        cos, sin = self.shape.rotation(stream.positions, dtype)
        routing = Routing(
            (num_understanding, len(hidden) - num_understanding),
            stream.to_attention,
            (cos[:, None], sin[:, None]),
            attend or (lambda _, q, k, v: packed_attention(q, k, v, stream.visibility)),
            self.branches.cuts_understanding,
        )
        read, generated, tapped = self.language_model(hidden, routing, self.branches.repa_layer)
        text = self.score(read[stream.outputs], stream)
        if latents is None:
            return Outputs(text)
        of_latents, of_classes = generated.tensor_split([len(latents.values)])
        return Outputs(
            text,
            -self.llm2vae(of_latents).float(),
            -self.reg_output_mlp(of_classes).float() if self.branches.reg_width else None,
            self.repa_mlp(tapped).float() if self.branches.repa_width and not attend else None,
        )

    def embed_ids(self, stream: Stream) -> Tensor:
        return self.language_model.model.embed_tokens(stream.ids)

    def score(self, states: Tensor, stream: Stream) -> Scores | Tensor:
        return self.language_model.lm_head(states, stream.labels)

    def _embed_patches(self, patches: Patches) -> Tensor:
        features = self.vit_model["vision_model"](patches)
        return self.connector(features) + self.vit_pos_embed(patches.places)

    def _embed_latents(self, latents: LatentRows, dtype: torch.dtype) -> list[Tensor]:
        sines, cosines = waves((1 - latents.t).float(), TIME_FEATURES // 2)
        time = self.time_embedder["mlp"](torch.cat([cosines, sines], dim=1).to(dtype))
        rows = self.vae2llm(latents.values.to(dtype)) + take_rows(time, latents.image_of_row)
        rows = rows + self.latent_pos_embed(latents.places)
        if not self.branches.reg_width:
            return [rows]
        return [rows, self.reg_input_mlp(latents.classes.to(dtype)) + time]


def initial_value(name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    if name.endswith(".pos_embed"):
        return position_table(math.isqrt(shape[0]), shape[1])
    if name.startswith(("language_model.", "vit_model.")) or not name.endswith(".weight"):
        return layers.initial_value(name, shape, rng)
    if name.startswith(("llm2vae.", "reg_output_mlp.")):
        return torch.zeros(shape)
    is_xavier = name.startswith(("repa_mlp.", "reg_input_mlp."))
    bound = math.sqrt(6 / sum(shape) if is_xavier else 1 / shape[1])  # or PyTorch's default
    return torch.empty(shape).uniform_(-bound, bound, generator=rng)
