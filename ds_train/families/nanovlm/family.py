"""nanoVLM as the loop sees it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ds_train.checkpoint.weights import Weights
from ds_train.data.records.chat import Chat
from ds_train.data.records.messages import IMAGE
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.errors import UserError
from ds_train.families import backbones
from ds_train.families.backbones import open_siglip
from ds_train.families.batched import BatchedFamily
from ds_train.families.nanovlm import convert
from ds_train.families.nanovlm.architecture import Architecture, from_recipe
from ds_train.families.nanovlm.data import Batch, BatchMaker, Example
from ds_train.families.nanovlm.generate import answer, serve
from ds_train.families.nanovlm.model import VisionLanguageModel, tile_flops
from ds_train.families.nanovlm.preview import show_example
from ds_train.families.nanovlm.recipe import NanoVlmRecipe
from ds_train.family import Losses, Shown
from ds_train.generation.batching import AnyRank, Decoding, Serve
from ds_train.generation.prompts import Case, Prompt
from ds_train.nn import layers
from ds_train.nn.decoder import DecoderShape
from ds_train.objectives.next_token import sums_by_sample
from ds_train.recipe.option_schema import Objective


class NanoVlm(BatchedFamily[NanoVlmRecipe]):
    recipe_type = NanoVlmRecipe
    blocks = (layers.Layer,)

    def load_files(self, folder: Path | None) -> None:
        model = self.recipe.model
        if folder:
            values, tokenizer = backbones.load_model_files(folder)
            self.architecture = Architecture.from_json(values)
        elif model.init_from:
            self.architecture = convert.read_architecture(model.init_from, model.ignore_config_keys)
            tokenizer = convert.read_tokenizer(model.init_from, model.tokenizer, self.architecture)
        else:
            self.architecture, tokenizer = from_recipe(model)
        backbones.check_length(self.architecture.language, self.recipe.chat.max_tokens)
        self.decoder = DecoderShape(self.architecture.language)
        self.chat = Chat(tokenizer, self.recipe.chat)
        self.batches = BatchMaker(self.recipe, self.chat, self.architecture)

    def save_files(self, folder: Path) -> None:
        backbones.save_model_files(folder, self.architecture.to_json(), self.chat.tokenizer)

    def measure_key(self) -> str:
        limits = [self.recipe.images.max_per_sample, self.recipe.data.max_pixels]
        images = [self.architecture.format, self.batches.tile_tokens, asdict(self.batches.tiling)]
        return json.dumps(["nanovlm 3", self.chat.fingerprint(), images, limits])

    def measure(self, sample: Sample) -> Sequence[int]:
        conversation, fields = self.batches.read(sample)
        tokens, _, num_tiles = self.batches.tokenize(conversation, fields, sample.visit)
        messages = conversation if isinstance(conversation, list) else []
        asked = [each.content.replace(IMAGE, "") for each in messages if each.role == "user"]
        is_captioned = asked[:1] == [self.recipe.chat.question]
        return len(tokens.ids), int(tokens.supervised.sum()), num_tiles, is_captioned

    def cost(self, visit: Visit) -> Cost:
        length, outputs, tiles, is_captioned = visit.measures
        work = self._flops(length, length * (length + 1) / 2, outputs, tiles)
        # Counted apart, as a question in a column of an unknown name would end up here unnoticed.
        group = f"asked {self.recipe.chat.question!r}" if is_captioned else "conversations"
        return Cost(length, work, group, f"{tiles} tile(s)", tiles)

    def encode(self, sample: Sample) -> Example:
        return self.batches.encode(sample)

    def show(self, sample: Sample, encoded: Example) -> Sequence[Shown]:
        return show_example(self.batches, encoded)

    def collate(self, samples: Sequence[Example]) -> Batch:
        return self.batches.collate(samples)

    def counts(self, batch: Batch) -> Mapping[str, float]:
        return {"text": len(batch.pack.rows)}

    def flops(self, batch: Batch) -> float:
        pack = batch.pack
        pairs = int(pack.positions.sum()) + len(pack.ids)
        return self._flops(len(pack.ids), pairs, len(pack.rows), len(batch.tiles.pixels))

    def samples_of_rows(self, batch: Batch) -> Mapping[str, Tensor]:
        of_tile = batch.sample_of_token[batch.tiles.rows[:: self.architecture.tile_tokens]]
        return {
            r"^vision\.layers": of_tile.repeat_interleave(self.architecture.grid**2),
            r"^language\.layers": batch.sample_of_token,
        }

    def build_model(self) -> nn.Module:
        return VisionLanguageModel(self.architecture, self.decoder)

    def initial_value(self, name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        return layers.initial_value(name, shape, rng)

    def part_of(self, name: str) -> str:
        return name.partition(".")[0]

    def published_weights(self, location: str, ema: bool) -> Weights:
        if ema:
            raise UserError(f"model.init_ema: {location} has no EMA. Set it to false.")
        return convert.open_published(location, self.architecture)

    def backbones(self) -> Mapping[str, Weights]:
        model, found = self.recipe.model, {}
        if model.pretrained and model.vision.path:
            found["vision."] = open_siglip(model.vision.path)
        if model.pretrained and model.language.path:
            key, config = "model.language.path", self.architecture.language
            found["language."] = backbones.dense_weights(key, model.language.path, config)
        return found

    def prepare(self, batch: Batch) -> Batch:
        return batch._replace(tiles=batch.tiles.in_range(self.architecture.pixel_range))

    def losses(self, model: nn.Module, inputs: Batch) -> Losses:
        loss = model(inputs.pack, inputs.tiles).loss
        ones = torch.ones_like(loss)
        per_sample = sums_by_sample(loss, ones, inputs.sample_of_output, inputs.num_samples)
        return Losses({"text": loss.sum()}, per_sample={"text": per_sample})

    def preference_terms(self) -> Mapping[str, Objective]:
        return {"text": "text"}

    def check_prompt(self, prompt: Prompt) -> None:
        self.batches.prompt_ids(prompt)

    def decoding(self, prompt: Prompt, seed: int) -> Decoding[str]:
        return answer(prompt, seed, self.batches)

    def server(self, model: nn.Module, any_rank: AnyRank) -> Serve:
        return partial(serve, model, self.batches, any_rank)

    def case(self, sample: Sample) -> Case:
        return self.batches.case(sample)

    def _flops(self, tokens: int, pairs: float, outputs: int, tiles: int) -> float:
        # A frozen tower has nothing before it that trains, so it has no backward pass.
        share = 1 if self.recipe.optimizer.peak_lr("vision") else 1 / 3
        vision = share * tiles * tile_flops(self.architecture)
        return vision + self.decoder.flops(tokens, pairs, outputs)
