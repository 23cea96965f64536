"""A family of your own: a network that gives the colour of any point, for a caption."""

import zlib

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import PositiveInt
from torch import nn

from ds_train.family import Cost, Family, Losses, Recipe, Section, captioned_picture

WORDS, SIDE, WIDTH = 512, 48, 64


class PaintSection(Section):
    points: PositiveInt = 128
    """How many of a picture's pixels each visit trains on."""
    size: PositiveInt = 160
    """The side of the pictures that it paints."""


class PainterRecipe(Recipe):
    paint: PaintSection = PaintSection()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.steering = nn.Linear(WORDS, 2 * WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, words):
        scale, shift = self.steering(words)[:, None].chunk(2, dim=-1)
        return hidden + nn.functional.gelu(self.linear(hidden) * (1 + scale) + shift)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.waves = nn.Linear(2, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.colour = nn.Linear(WIDTH, 3)

    def forward(self, words, points):  # [samples, WORDS] and [samples, points, 2]
        words, points = (each.to(self.waves.weight.dtype) for each in (words, points))
        hidden = torch.sin(6 * self.waves(points))
        for block in self.blocks:
            hidden = block(hidden, words)
        return self.colour(hidden).float()


def bag_of_words(caption):
    slots = [zlib.crc32(word.encode()) % WORDS for word in caption.lower().split()]
    return np.isin(np.arange(WORDS), slots)


class Painter(Family[PainterRecipe]):
    recipe_type = PainterRecipe
    blocks = (Block,)

    def cost(self, visit):
        return Cost(tokens=self.recipe.paint.points, work=1)

    def encode(self, sample):
        picture, captions = captioned_picture(sample, self.recipe)
        pixels = np.asarray(ImageOps.fit(picture, (SIDE, SIDE))) / 255
        rng = sample.visit.rng()  # the only source of chance, so any layout gives the same run
        points = rng.random((self.recipe.paint.points, 2))
        rows, columns = (points * SIDE).astype(int).T
        return bag_of_words(rng.choice(captions)), points - 0.5, pixels[rows, columns]

    def collate(self, samples):  # a rank may get none, and then runs zero rows
        shapes = [(WORDS,), (self.recipe.paint.points, 2), (self.recipe.paint.points, 3)]
        arrays = [np.float32([sample[part] for sample in samples]) for part in range(3)]
        return [torch.tensor(a).view(-1, *shape) for a, shape in zip(arrays, shapes, strict=True)]

    def counts(self, batch):
        return {"colour": batch[2].numel()}

    def flops(self, batch):
        return 6 * 3 * WIDTH**2 * len(batch[0]) * self.recipe.paint.points

    def build_model(self):
        return Network()

    def initial_value(self, name, shape, rng):
        return torch.randn(shape, generator=rng) * (1 if name.startswith("waves") else 0.05)

    def losses(self, model, inputs):
        words, points, colours = inputs
        return Losses({"colour": (model(words, points) - colours).square().sum()})

    def generate(self, model, prompts):
        size, device = self.recipe.paint.size, next(model.parameters()).device
        words = torch.tensor(np.stack([bag_of_words(p.text) for p in prompts]), device=device)
        axis = torch.linspace(-0.5, 0.5, size, device=device)
        colours = model(words, torch.cartesian_prod(axis, axis)[None]).clamp(0, 1) * 255
        return [Image.fromarray(each.view(size, size, 3).byte().cpu().numpy()) for each in colours]
