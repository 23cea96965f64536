"""The network. Its layers are transformers' own."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer, SiglipVisionEmbeddings

from ds_train.families.nanovlm.architecture import Architecture
from ds_train.nn.cross_entropy import Scores
from ds_train.nn.decoder import Config, Decoder, DecoderShape, Pack
from ds_train.nn.layers import run_layers


class Tiles(NamedTuple):
    pixels: Tensor  # [tiles, 3, side, side]: bytes in a batch, and the model's range once prepared
    rows: Tensor  # [tiles * tokens of a tile]: the placeholders in the pack

    def in_range(self, pixel_range: tuple[float, float]) -> "Tiles":
        low, high = pixel_range
        return self._replace(pixels=self.pixels.to(torch.float32) * ((high - low) / 255) + low)


class Vision(nn.Module):
    """SigLIP without its pooling head."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        config._attn_implementation = "sdpa"
        self.embeddings = SiglipVisionEmbeddings(config)
        self.layers = nn.ModuleList(
            SiglipEncoderLayer(config) for _ in range(config.num_hidden_layers)
        )
        self.post_layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        # They come transposed, which every layer's sum would inherit, and its norms would copy.
        patches = self.embeddings(pixels).contiguous()
        return self.post_layernorm(run_layers(self.layers, patches))


class VisionLanguageModel(nn.Module):
    def __init__(self, architecture: Architecture, decoder: DecoderShape) -> None:
        super().__init__()
        self.shuffle, self.grid = architecture.pixel_shuffle, architecture.grid
        self.vision = Vision(architecture.vision)
        shuffled_width = architecture.vision.hidden_size * self.shuffle**2
        self.projector = nn.Linear(shuffled_width, decoder.config.hidden_size, bias=False)
        self.language = Decoder(decoder)

    def forward(self, pack: Pack, tiles: Tiles | None) -> Scores | Tensor:
        """With None the vision tower is not called, so every rank must pass None together."""
        if tiles is None:
            return self.language(pack)
        return self.language(pack, (tiles.rows, self.embed_tiles(tiles.pixels).flatten(0, 1)))

    def embed_tiles(self, pixels: Tensor) -> Tensor:
        """[tiles, tokens, width]: each token is a square of patches, side by side."""
        sides = (self.grid // self.shuffle, self.shuffle)
        patches = self.vision(pixels).unflatten(1, sides * 2)  # [tiles, row, y, column, x, width]
        return self.projector(patches.transpose(2, 3).flatten(3).flatten(1, 2))


def tile_flops(architecture: Architecture) -> float:
    """Of the tower and the projector, forward and backward."""
    vision, patches = architecture.vision, architecture.grid**2
    width = vision.hidden_size
    layer = 6 * width * (4 * width + 2 * vision.intermediate_size) + 12 * width * patches
    ends = 6 * width * (3 * vision.patch_size**2 + architecture.language.hidden_size)
    return patches * (vision.num_hidden_layers * layer + ends)
