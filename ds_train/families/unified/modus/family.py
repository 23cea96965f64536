"""MODUS as the loop sees it. Sources and prompts without a target are BAGEL's."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from ds_train.data.records.tokenizers import Tokenizer
from ds_train.data.samples import Sample
from ds_train.errors import SkipSample
from ds_train.families.unified.data.answers import CausalAnswers
from ds_train.families.unified.data.cases import case_for_targets
from ds_train.families.unified.data.encoders import Encoded
from ds_train.families.unified.data.packing import Batch
from ds_train.families.unified.data.segments import Grid
from ds_train.families.unified.data.sources import SourceReader
from ds_train.families.unified.family import Unified
from ds_train.families.unified.losses import Term
from ds_train.families.unified.modus.assess import assess, generate_target, open_decoder
from ds_train.families.unified.modus.data import AnyToAnySource
from ds_train.families.unified.modus.generate import Chain, read_request
from ds_train.families.unified.modus.modalities import modalities_of
from ds_train.families.unified.modus.modalities.vocabulary import ModusVocabulary
from ds_train.families.unified.modus.model import ModusNetwork
from ds_train.families.unified.modus.packing import ModusPacker, position_tables
from ds_train.families.unified.modus.recipe import ModusRecipe, ModusSource
from ds_train.families.unified.modus.recipe.registry import RGB, TEXT, meanings
from ds_train.families.unified.modus.tasks import TaskPlanner
from ds_train.family import Assessment
from ds_train.generation.batching import AnyRank, Decoding
from ds_train.generation.prompts import Case, Output, Prompt
from ds_train.recipe.data_schema import Source


class Modus(Unified[ModusRecipe]):
    recipe_type = ModusRecipe
    adds_tokens = True
    vocabulary: ModusVocabulary

    def make_vocabulary(self, tokenizer: Tokenizer) -> ModusVocabulary:
        return ModusVocabulary(tokenizer, self.recipe.model)

    def make_answers(self) -> CausalAnswers:
        return CausalAnswers(self.recipe.answer_settings("none"), self.vocabulary)

    def load_files(self, folder: Path | None) -> None:
        super().load_files(folder)
        recipe, vocabulary = self.recipe, self.vocabulary
        self.registry = registry = recipe.model.modalities
        self.architecture = self.architecture.meaning(meanings(registry, vocabulary.bins))
        scales = np.ones(vocabulary.size, np.float32)
        if recipe.text.reweight_coordinates:
            scales = vocabulary.coordinate_scales()
        self.packer = ModusPacker(
            self.architecture,
            self.branches,
            modalities=registry,
            vocabulary=vocabulary,
            scales=scales,
        )
        self.modalities = modalities_of(recipe, vocabulary)
        self.tasks = TaskPlanner(recipe, self.modalities, self.planner.sizers)
        self.statistics = self._statistics()

    # Data

    def measurer_for(self, source: Source) -> SourceReader:
        assert isinstance(source, ModusSource)
        if source.target:
            return AnyToAnySource(self.tasks, self.maker, source)
        return super().measurer_for(source)

    # Model

    def build_model(self) -> nn.Module:
        tables = position_tables(self.registry)
        return ModusNetwork(self.architecture, self.decoder, self.branches, self.vocabulary, tables)

    def prepare(self, batch: Batch) -> tuple[Batch, Encoded]:
        batch, encoded = super().prepare(batch)
        if self.recipe.flow.normalize:
            self.statistics = self.statistics.to(encoded.latents.device)
            # In generation, the rows of images that are not there yet come last.
            image_of_row = batch.images.image_of_row[: len(encoded.latents)]
            of_row = batch.stream.tags.modality_of_image[image_of_row]
            mean, deviation = self.statistics[:, of_row]
            encoded = encoded._replace(latents=(encoded.latents - mean) / deviation)
        return batch, encoded

    def terms(self, batch: Batch) -> dict[str, Term]:
        pooled, tags, terms = super().terms(batch), batch.stream.tags, {}
        for number, (name, modality) in enumerate(self.registry.items()):
            is_image = modality.kind == "image"
            term = pooled["flow" if is_image else "text"]
            owners = tags.modality_of_image if is_image else tags.modality_of_output
            terms[name] = term._replace(counts=term.counts * (owners == number))
        return terms

    def loss_weights(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """Images make one mean over their tokens, and so may the others."""
        recipe, weights = self.recipe, dict[str, float]()
        for is_image, weight in ((True, recipe.flow.weight), (False, recipe.text.weight)):
            own = {
                n: counts[n] for n, m in self.registry.items() if (m.kind == "image") == is_image
            }
            if not is_image and recipe.text.reduction == "modalities":
                own = {name: float(count > 0) for name, count in own.items()}
            weights |= {
                name: weight * share / (sum(own.values()) or 1) for name, share in own.items()
            }
        return weights

    # Sampling

    def check_prompt(self, prompt: Prompt) -> None:
        if isinstance(prompt.entry, Sample):  # of a source with a target
            return
        if (request := read_request(prompt, self.recipe.sample, self.modalities)) is None:
            super().check_prompt(prompt)
            return
        self.prompter.grid_to_draw(None)
        self.prompter.checked([self.maker.prompt(request.words)])

    def decoding(self, prompt: Prompt, seed: int) -> Decoding[Output]:
        chain = self._chain((seed, 0), seed)
        if isinstance(prompt.entry, Sample):
            target, made, _ = yield from generate_target(prompt.entry, chain)
            return {
                target.name + end: part for end, part in target.show(made, chain.backdrop).items()
            }
        if (request := read_request(prompt, self.recipe.sample, self.modalities)) is None:
            return (yield from super().decoding(prompt, seed))
        return (yield from chain.serve(request, self.prompter.grid_to_draw))

    def case(self, sample: Sample) -> Case:
        """`sample.targets` are asked of a sample's image, with any words that they need."""
        source, targets = sample.visit.settings, self.recipe.sample.targets
        if source.target or not targets:
            return super().case(sample)
        is_worded = any(self.modalities[name].needs_words or name == TEXT for name in targets)
        return case_for_targets(sample, self.recipe, is_worded)

    def decode_latents(self, rows: Tensor, grid: Grid, modality: str = RGB) -> Image:
        mean, deviation = self.statistics[:, list(self.registry).index(modality)].to(rows.device)
        return super().decode_latents(rows * deviation + mean, grid)

    def start_assessing(self) -> int:
        settings = self.recipe.validation
        self.decoders = {
            n: open_decoder(self.modalities[n], at) for n, at in settings.decoders.items()
        }
        return settings.generated

    def assessed_figures(self) -> Sequence[str]:
        figures = [f"{name}/{modality.figure}" for name, modality in self.modalities.items()]
        return [*figures, *(f"{name}/cosine" for name in self.recipe.validation.decoders)]

    def assess_share(
        self, model: nn.Module, samples: Sequence[Sample], any_rank: AnyRank
    ) -> Sequence[Assessment | SkipSample | None]:
        def assessing(sample: Sample) -> Decoding[Assessment | SkipSample | None]:
            if not sample.visit.settings.target:
                return None
            chain = self._chain(sample.visit.entropy, self.recipe.sample.seed)
            return (yield from assess(sample, chain, self.decoders))

        return list(self.run(model, map(assessing, samples), any_rank))

    def _chain(self, entropy: tuple[int, ...], seed: int) -> Chain:
        rng = np.random.default_rng(entropy)
        return Chain(self.runner, self.tasks, self.maker, self.decode_latents, rng, seed)

    def _statistics(self) -> Tensor:
        """[2, registry, features]: the means and the deviations of their latents."""
        statistics = torch.tensor([0.0, 1.0])[:, None, None].repeat(
            1, len(self.registry), self.branches.latent_width
        )
        for number, modality in enumerate(self.registry.values()):
            if self.recipe.flow.normalize and modality.latent_mean:
                of_channels = torch.tensor([modality.latent_mean, modality.latent_std])
                statistics[:, number] = of_channels.repeat(1, self.architecture.latent_patch**2)
        return statistics
