"""LLaDA2 as the loop sees it."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ds_train.checkpoint.weights import Weights
from ds_train.data.records.chat import Chat
from ds_train.data.records.questions import read_question
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.data.shards import CountPieces
from ds_train.errors import UserError
from ds_train.families import backbones
from ds_train.families.batched import BatchedFamily
from ds_train.families.llada2.architecture import describe
from ds_train.families.llada2.convert import open_published
from ds_train.families.llada2.data import Batch, BatchMaker, Example, refuse_images
from ds_train.families.llada2.documents import count_pieces, is_document, piece_of
from ds_train.families.llada2.generate import answer, prompt_ids, serve
from ds_train.families.llada2.losses import masked_losses, term_counts, term_weights
from ds_train.families.llada2.recipe import Llada2Recipe
from ds_train.families.preview import heading, token_runs
from ds_train.family import Losses, Shown
from ds_train.generation.batching import AnyRank, Decoding, Serve
from ds_train.generation.prompts import Case, Prompt
from ds_train.nn import layers
from ds_train.nn.attention.patterns import Segments, Visibility, count_pairs
from ds_train.nn.decoder import Decoder, DecoderShape
from ds_train.objectives.masked_diffusion import Diffusion
from ds_train.recipe.option_schema import Objective

# The first that a parameter's name contains applies; the others are embeddings and the head.
_PARTS = {
    "norm": "norms",
    ".self_attn.": "attention",
    ".mlp.experts.": "experts",
    ".mlp.gate.": "router",
    ".mlp.": "mlp",
}


class Llada2(BatchedFamily[Llada2Recipe]):
    recipe_type = Llada2Recipe
    blocks = (layers.Layer,)

    def load_files(self, folder: Path | None) -> None:
        if folder:
            values, tokenizer = backbones.load_model_files(folder)
            self.config = backbones.config_of(values["language"])
        else:
            self.config, tokenizer = describe(self.recipe.model)
        backbones.check_length(self.config, self.recipe.chat.max_tokens)
        settings = self.recipe.diffusion
        self.decoder = DecoderShape(self.config)
        self.chat = Chat(tokenizer, self.recipe.chat)
        self.diffusion = Diffusion(
            tokenizer.mask_token_id,
            settings.block_size if settings.attention == "block" else None,
            shift=int(settings.labels == "shifted"),
        )
        self.batches = BatchMaker(self.recipe, self.chat, self.diffusion, self.config.hidden_size)

    def save_files(self, folder: Path) -> None:
        values = {"language": backbones.values_of(self.config)}
        backbones.save_model_files(folder, values, self.chat.tokenizer)

    def measure_key(self) -> str:
        fill = self.recipe.diffusion.model_dump(include={"block_size", "fill", "fill_blocks"})
        ids = [self.diffusion.mask_id, self.batches.fill_id]
        return json.dumps(["llada2 1", self.chat.fingerprint(), ids, fill])

    def measure(self, sample: Sample) -> Sequence[int]:
        return self.batches.measure(sample)

    def splitter(self) -> CountPieces:
        return count_pieces

    def cost(self, visit: Visit) -> Cost:
        settings, is_text = self.recipe.diffusion, is_document(visit.measures)
        length, prompt_length = (piece_of(visit).length, 1) if is_text else visit.measures
        diffusion = self.diffusion.with_blocks_of(settings.scheduled_size(visit.step))
        rows = diffusion.num_rows(length, prompt_length, settings.num_copies)
        scored = 1 if settings.complementary else sum(settings.noise) / 2
        scored += 0.75 * bool(settings.editing)
        pairs = length**2 * (1 + settings.num_copies) / 2
        work = self.decoder.flops(rows, pairs, (length - prompt_length) * scored)
        group = "plain text" if is_text else "conversations"
        return Cost(length, work, group, f"up to {2 ** (length - 1).bit_length()} tokens")

    def encode(self, sample: Sample) -> Example:
        return self.batches.encode(sample)

    def show(self, sample: Sample, encoded: Example) -> Sequence[Shown]:
        noised, tokenizer = encoded.noised, self.chat.tokenizer
        shown = token_runs(tokenizer, noised.ids, noised.masked, noised.masked)
        if (masked := noised.complement) is not None:
            shown += [
                heading("the inverse mask"),
                *token_runs(tokenizer, noised.ids, masked, masked),
            ]
        if edited := noised.edited:
            is_masked = encoded.maskable & ~edited.scored
            ids = np.where(is_masked, noised.ids, edited.ids)
            shown += [
                heading("a draft to edit"),
                *token_runs(tokenizer, ids, edited.scored, is_masked),
            ]
        return shown

    def collate(self, samples: Sequence[Example]) -> Batch:
        return self.batches.collate(samples)

    def counts(self, batch: Batch) -> Mapping[str, float]:
        return term_counts(batch, self.recipe.diffusion)

    def flops(self, batch: Batch) -> float:
        pattern = batch.pack.pattern
        assert isinstance(pattern, Segments | Visibility)
        if isinstance(pattern, Segments):
            pairs = sum(count * length**2 for count, length in pattern.runs)
        else:
            pairs = count_pairs(pattern.spans)
        return self.decoder.flops(len(batch.pack.ids), pairs, len(batch.pack.rows))

    def samples_of_rows(self, batch: Batch) -> Mapping[str, Tensor]:
        return {"^layers": batch.sample_of_token}

    def build_model(self) -> nn.Module:
        return Decoder(self.decoder)

    def initial_value(self, name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        return layers.initial_value(name, shape, rng)

    def part_of(self, name: str) -> str:
        return next((part for mark, part in _PARTS.items() if mark in name), "embeddings")

    def published_weights(self, location: str, ema: bool) -> Weights:
        if ema:
            raise UserError(f"model.init_ema: {location} has no EMA. Set it to false.")
        return open_published(location, self.config)

    def backbones(self) -> Mapping[str, Weights]:
        model = self.recipe.model
        if not (model.backbone and model.pretrained):
            return {}
        return {"": backbones.dense_weights("model.backbone", model.backbone, self.config)}

    def losses(self, model: nn.Module, inputs: Batch) -> Losses:
        return masked_losses(model, inputs, self.recipe.diffusion)

    def loss_weights(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        return term_weights(counts, self.recipe.diffusion)

    def preference_terms(self) -> Mapping[str, Objective]:
        return {"answer": "text", "fill": "text"}

    def decoding(self, prompt: Prompt, seed: int) -> Decoding[str]:
        return answer(prompt_ids(prompt, self.chat), seed, self.batches, self.recipe.sample)

    def server(self, model: nn.Module, any_rank: AnyRank) -> Serve:
        return partial(serve, model, self.chat)

    def check_prompt(self, prompt: Prompt) -> None:
        if prompt.image:
            raise UserError("--image, sample.images: LLaDA2 reads text alone. Leave it out.")
        prompt_ids(prompt, self.chat)

    def case(self, sample: Sample) -> Case:
        refuse_images(sample)
        return Case.of(read_question(sample.files, self.recipe.chat, num_images=0), sample)
