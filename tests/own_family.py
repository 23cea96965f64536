"""A family from outside the package, and unlike Lumina: text, tied weights, a buffer, and a
branch that only some samples use."""

import json
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from ds_train.family import Cost, Family, Losses, Recipe


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 16)
        self.width_reader = nn.Linear(16, 1)
        self.head = nn.Linear(16, 256, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("gain", torch.rand(16) + 1)

    def forward(self, inputs, targets, rows, widths):
        hidden = self.embedding(inputs) * self.gain
        logits, guesses = self.head(hidden), self.width_reader(hidden[rows])[:, 0]
        return {
            "text": F.cross_entropy(logits, targets, reduction="sum"),
            "width": F.mse_loss(guesses, widths, reduction="sum"),
        }


class Bytes(Family[Recipe]):
    def cost(self, visit):
        return Cost(tokens=visit.members["json"].num_bytes, work=visit.members["json"].num_bytes)

    def encode(self, sample):
        is_labelled = sample.visit.rng().random() < 0.2
        return list(sample.files["json"]), sample.visit.members[
            "bmp"
        ].width if is_labelled else None

    def collate(self, samples):
        inputs, targets, rows, widths = [], [], [], []
        for text, width in samples:
            if width is not None:
                rows.append(len(inputs))
                widths.append(width / 50)
            inputs += text[:-1]
            targets += text[1:]
        ids = [torch.tensor(values, dtype=torch.long) for values in (inputs, targets, rows)]
        return (*ids, torch.tensor(widths))

    def counts(self, batch):
        return {"text": len(batch[1]), "width": len(batch[3])}

    def flops(self, batch):
        return 6 * 16 * 256 * len(batch[0])

    def build_model(self):
        return Model()

    def initial_value(self, name, shape, rng):
        return 0.1 * torch.randn(shape, generator=rng)

    def losses(self, model, inputs):
        return Losses(model(*inputs))

    def generate(self, model, prompts):
        return [prompt.text.upper() for prompt in prompts]


class WeighingRecipe(Recipe):
    weighs_samples: ClassVar[bool] = True


class Answers(Family[WeighingRecipe]):
    """With no more than preference tuning asks of a family."""

    recipe_type = WeighingRecipe
    initial_value = Bytes.initial_value

    def cost(self, visit):
        return Cost(tokens=10, work=10)

    def encode(self, sample):
        return list(json.loads(sample.files["json"])["answer"].encode())

    def collate(self, samples):
        owners = [number for number, text in enumerate(samples) for _ in text]
        ids = [each for text in samples for each in text]
        return *(torch.tensor(each, dtype=torch.long) for each in (ids, owners)), len(samples)

    def counts(self, batch):
        return {"text": len(batch[0])}

    def flops(self, batch):
        return 0

    def build_model(self):
        return nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 256))

    def losses(self, model, inputs):
        ids, owners, count = inputs
        each = F.cross_entropy(model(torch.zeros_like(ids)), ids, reduction="none")
        pairs = torch.stack([each, torch.ones_like(each)])
        by_sample = each.new_zeros(2, count).index_add(1, owners, pairs)
        return Losses({"text": each.sum()}, per_sample={"text": by_sample})

    def preference_terms(self):
        return {"text": "text"}
