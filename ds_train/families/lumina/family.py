"""Lumina as the loop sees it."""

from collections.abc import Mapping, Sequence

import torch
from PIL.Image import Image
from torch import Tensor, nn

from ds_train.checkpoint.weights import Weights
from ds_train.data.augmentation.captions import completed_caption
from ds_train.data.records.captions import find_captions
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.errors import UserError
from ds_train.families.batched import BatchedFamily
from ds_train.families.lumina.cache import LuminaCacher
from ds_train.families.lumina.convert import check_config, open_published
from ds_train.families.lumina.data import Batch, BatchMaker, Example
from ds_train.families.lumina.encoders import FrozenEncoders, Inputs
from ds_train.families.lumina.generate import generate_image, server
from ds_train.families.lumina.losses import flow_losses, term_weights
from ds_train.families.lumina.model import Block, NextDiT, initial_value, pack_flops
from ds_train.families.lumina.preview import show_example
from ds_train.families.lumina.recipe import LuminaRecipe
from ds_train.family import EncoderUse, Losses, Shown
from ds_train.generation.batching import AnyRank, Decoding, Serve
from ds_train.generation.prompts import Case, Prompt
from ds_train.recipe.option_schema import Objective

_PARTS = {
    "cap_embedder": "text",
    "context_refiner": "text",
    "x_embedder": "image",
    "noise_refiner": "image",
    "t_embedder": "time",
    "layers": "blocks",
    "final_layer": "output",
}


class Lumina(BatchedFamily[LuminaRecipe]):
    recipe_type = LuminaRecipe
    blocks = (Block,)

    def __init__(self, recipe: LuminaRecipe) -> None:
        super().__init__(recipe)
        self.shape = recipe.model.architecture()
        self.encoders = FrozenEncoders(recipe)
        self.batches = BatchMaker(recipe, self.encoders.text.tokenize)
        self.terms = term_weights(recipe)

    def cost(self, visit: Visit) -> Cost:
        return self.batches.cost(visit)

    def remarks(self, sample: Sample) -> Sequence[str]:
        return self.batches.remarks(sample)

    def encode(self, sample: Sample) -> Example:
        return self.batches.encode(sample)

    def show(self, sample: Sample, encoded: Example) -> Sequence[Shown]:
        return show_example(self.batches, self.encoders.text, sample, encoded)

    def collate(self, samples: Sequence[Example]) -> Batch:
        return self.batches.collate(samples)

    def counts(self, batch: Batch) -> Mapping[str, float]:
        return dict.fromkeys(self.terms, batch.num_images)

    def flops(self, batch: Batch) -> float:
        return pack_flops(self.shape, batch.layout)

    def samples_of_rows(self, batch: Batch) -> Mapping[str, Tensor]:
        layout, of_text = batch.layout, batch.places.argsort()
        of_image = of_text.repeat(len(self.terms))  # the pooled views follow in the same order
        lengths = torch.tensor([len(text) for text in batch.texts], dtype=torch.long)
        return {
            r"\d\.adaLN_modulation": of_image,
            "^context_refiner": of_text.repeat_interleave(lengths),
            "^noise_refiner": of_image[layout.image_of_patch],
            "^layers": of_image[layout.image_of_token],
        }

    def build_model(self) -> nn.Module:
        return NextDiT(self.shape, self.recipe.latent_channels, self.encoders.text.width)

    def initial_value(self, name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        return initial_value(name, shape, rng)

    def part_of(self, name: str) -> str:
        return _PARTS[name.partition(".")[0]]

    def published_weights(self, location: str, ema: bool) -> Weights:
        check_config(self.recipe.model, location)
        return open_published(location, ema)

    def load_encoders(self, device: torch.device, dtype: torch.dtype) -> None:
        self.load_encoders_for(EncoderUse(), device, dtype)

    def sketch_encoders(self, dtype: torch.dtype) -> Mapping[str, nn.Module]:
        return self.sketch_encoders_for(EncoderUse(), dtype)

    def load_encoders_for(self, use: EncoderUse, device: torch.device, dtype: torch.dtype) -> None:
        self.encoders.load(use, device, dtype)

    def sketch_encoders_for(self, use: EncoderUse, dtype: torch.dtype) -> Mapping[str, nn.Module]:
        return self.encoders.load_on_meta(use, dtype)

    def encoder_identities(self) -> dict[str, str]:
        return self.encoders.identities()

    @property
    def has_costly_encoders(self) -> bool:
        return self.encoders.are_costly

    def cacher(self) -> LuminaCacher:
        return LuminaCacher(self.recipe, self.batches, self.encoders)

    def prepare(self, batch: Batch) -> Inputs:
        return self.encoders.prepare(batch)

    def losses(self, model: nn.Module, inputs: Inputs) -> Losses:
        return flow_losses(model, inputs, self.terms)

    def loss_weights(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        return self.terms

    def preference_terms(self) -> Mapping[str, Objective]:
        return {"flow": "flow"}

    def check_prompt(self, prompt: Prompt) -> None:
        if prompt.image:
            raise UserError("--image, sample.images: Lumina reads text alone. Leave it out.")
        if len(prompt.messages) > 1 + bool(prompt.system):
            raise UserError("Lumina takes one text, and no conversation.")

    def decoding(self, prompt: Prompt, seed: int) -> Decoding[Image]:
        recipe = self.recipe
        if prompt.system:
            settings = recipe.sample.model_copy(update={"system_prompt": prompt.system})
            recipe = recipe.model_copy(update={"sample": settings})
        return generate_image(prompt.text, seed, self.encoders, recipe)

    def server(self, model: nn.Module, any_rank: AnyRank) -> Serve:
        return server(model, self.recipe, self.encoders.text.width)

    def case(self, sample: Sample) -> Case:
        fields = dict.fromkeys([*self.recipe.captions.fields, "json.prompt"])
        caption = find_captions(sample.files, [*fields])[1][0]
        return Case(Prompt(completed_caption(caption, sample.visit.settings)))
