"""MODUS as the loop sees it. Sources and prompts without a target are BAGEL's."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from PIL.Image import Image
from torch import Tensor, nn

from ds_train.data.measures import Measurer
from ds_train.data.records.tokenizers import Tokenizer
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.data.shards import RowFilter
from ds_train.errors import FilteredOut
from ds_train.families.modus.chains import Chain
from ds_train.families.modus.model import ModusNetwork
from ds_train.families.modus.offers import Offer, RowReader
from ds_train.families.modus.packing import ModusPacker, position_tables
from ds_train.families.modus.presenting import Presenter, loaded
from ds_train.families.modus.recipe import ModusHeldOut, ModusRecipe
from ds_train.families.modus.registry import RGB, meanings
from ds_train.families.modus.requests import Request, RequestReader
from ds_train.families.modus.results import Results
from ds_train.families.modus.samples import Choice, Composer, RowMeasurer
from ds_train.families.modus.scores import Scorer, open_decoder
from ds_train.families.modus.tokens import ModusVocabulary
from ds_train.families.unified.caching import with_posteriors
from ds_train.families.unified.data.answers import CausalAnswers
from ds_train.families.unified.data.outline import count_tokens
from ds_train.families.unified.data.packing import Batch
from ds_train.families.unified.data.segments import Grid, Segment
from ds_train.families.unified.family import Unified
from ds_train.families.unified.generate.context import Runner
from ds_train.families.unified.generate.writing import write_tokens
from ds_train.families.unified.losses import Term
from ds_train.families.unified.model.encoders import Clean
from ds_train.family import Assessment, Output, Prompt
from ds_train.recipe.data_schema import HeldOutSource

_SHOWN_SIDE = 384  # of the pictures on a validation sheet


class Modus(Unified[ModusRecipe]):
    recipe_type = ModusRecipe
    adds_tokens = True
    vocabulary: ModusVocabulary

    def make_vocabulary(self, tokenizer: Tokenizer) -> ModusVocabulary:
        return ModusVocabulary(tokenizer, self.recipe.model)

    def make_answers(self) -> CausalAnswers:
        return CausalAnswers(self.recipe.text, self.vocabulary)

    def write(self, runner: Runner, prompt: Sequence[Segment]) -> list[int]:
        return write_tokens(runner, prompt, self.vocabulary, self.recipe.sample)

    def load_files(self, folder: Path | None) -> None:
        super().load_files(folder)
        recipe, vocabulary = self.recipe, self.vocabulary
        self.modalities = modalities = recipe.model.modalities
        self.architecture = self.architecture.meaning(meanings(modalities, vocabulary.bins))
        scales = np.ones(vocabulary.size, np.float32)
        if recipe.text.reweight_coordinates:
            scales = vocabulary.coordinate_scales()
        self.packer = ModusPacker(
            self.architecture,
            self.branches,
            modalities=modalities,
            vocabulary=vocabulary,
            scales=scales,
        )
        self.reader = RowReader(vocabulary, recipe.data.max_pixels)
        self.measurer = RowMeasurer(recipe, vocabulary, self.reader, list(recipe.slots().values()))
        self.composer = Composer(self.measurer, self.outliner.sizers)
        self.presenter = Presenter(self.maker, vocabulary)
        self.requests, self.results = RequestReader(recipe, vocabulary), Results(vocabulary)
        self.statistics = self._statistics()

    # Data

    def measurer_for(self, source: HeldOutSource) -> Measurer:
        assert isinstance(source, ModusHeldOut)
        return self.measurer if source.target else super().measurer_for(source)

    def row_filter(self, source: HeldOutSource) -> RowFilter | None:
        assert isinstance(source, ModusHeldOut)
        if source.target and self.recipe.data.missing_target == "pass":
            return self.composer.row_filter(source)
        return None

    def cost(self, visit: Visit) -> Cost:
        if not (target := visit.settings.target):
            return super().cost(visit)
        chosen = self.composer.choose(visit, rng := visit.rng())
        pieces = [piece for _, piece in self.composer.outline(chosen, rng)]
        if (total := count_tokens(pieces)) > (limit := self.recipe.chat.max_tokens):
            raise FilteredOut(f"its {total:,} tokens exceed chat.max_tokens ({limit:,})")
        # The summary then shows at a glance which conditions the data really has.
        given = f"from {chosen[0][0].slot.name}"
        return self.cost_of(pieces, f"to {target}")._replace(bucket=given)

    def remarks(self, sample: Sample) -> Sequence[str]:
        return () if sample.visit.settings.target else super().remarks(sample)

    def encode(self, sample: Sample) -> list[Segment]:
        if not sample.visit.settings.target:
            return super().encode(sample)
        chosen = self.composer.choose(sample.visit, rng := sample.visit.rng())
        pieces = self.composer.outline(chosen, rng)
        choices = list(dict.fromkeys(choice for choice, _ in pieces))
        offers = self._offers(sample, choices, rng, self.recipe.data.reduced_decoding)
        shown = [(choice.slot, offers[choice], piece) for choice, piece in pieces]
        return with_posteriors(sample, self.presenter.segments(shown, rng))

    # Model

    def build_model(self) -> nn.Module:
        tables = position_tables(self.modalities)
        return ModusNetwork(self.architecture, self.decoder, self.branches, self.vocabulary, tables)

    def prepare(self, batch: Batch) -> tuple[Batch, Clean]:
        batch, clean = super().prepare(batch)
        if self.recipe.flow.normalize:
            self.statistics = self.statistics.to(clean.latents.device)
            of_row = batch.stream.tags.modality_of_picture[batch.pictures.picture_of_row]
            mean, deviation = self.statistics[:, of_row]
            clean = clean._replace(latents=(clean.latents - mean) / deviation)
        return batch, clean

    def terms(self, batch: Batch) -> dict[str, Term]:
        pooled, tags, terms = super().terms(batch), batch.stream.tags, {}
        for number, (name, modality) in enumerate(self.modalities.items()):
            is_image = modality.kind == "image"
            term = pooled["flow" if is_image else "text"]
            owners = tags.modality_of_picture if is_image else tags.modality_of_output
            terms[name] = term._replace(counts=term.counts * (owners == number))
        return terms

    def loss_weights(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """Pictures make one mean over their tokens, and so may the others."""
        recipe, weights = self.recipe, dict[str, float]()
        for is_image, weight in ((True, recipe.flow.weight), (False, recipe.text.weight)):
            own = {
                n: counts[n] for n, m in self.modalities.items() if (m.kind == "image") == is_image
            }
            if not is_image and recipe.text.reduction == "modalities":
                own = {name: float(count > 0) for name, count in own.items()}
            weights |= {
                name: weight * share / (sum(own.values()) or 1) for name, share in own.items()
            }
        return weights

    # Sampling

    def check_prompt(self, prompt: Prompt) -> None:
        if (request := self.requests.read(prompt)) is None:
            super().check_prompt(prompt)
            return
        self.prompter.grid_to_draw(None)
        self.prompter.checked([self.maker.prompt(request.words)])

    def generate_one(self, runner: Runner, prompt: Prompt, number: int) -> Output:
        if (request := self.requests.read(prompt)) is None:
            return super().generate_one(runner, prompt, number)
        return self._serve(self._chain(runner, (self.recipe.sample.seed, number)), request)

    def picture(self, rows: Tensor, grid: Grid, modality: str = RGB) -> Image:
        mean, deviation = self.statistics[:, list(self.modalities).index(modality)].to(rows.device)
        return super().picture(rows * deviation + mean, grid)

    def example(self, sample: Sample) -> tuple[Prompt, str] | None:
        return None if sample.visit.settings.target else super().example(sample)

    def start_assessing(self) -> int:
        settings, slots = self.recipe.validation, self.recipe.slots()
        decoders = {name: open_decoder(slots[name], at) for name, at in settings.decoders.items()}
        self.scorer = Scorer(self.results, decoders)
        return settings.generated

    def assess(self, model: nn.Module, sample: Sample) -> Assessment | None:
        visit = sample.visit
        if not visit.settings.target:
            return None
        rng = visit.rng()
        chosen = [choice for each in self.composer.choose(visit, rng) for choice in each]
        *given, (target, truth) = self._offers(sample, chosen, rng).items()
        chain = self._chain(Runner(model, self.packer, self.prepare), visit.entropy)
        shown: dict[str, Image | str] = {}
        for number, (choice, offer) in enumerate(given, start=1):
            chain.give(choice.slot, offer)
            *_, part = self.results.shown(choice.slot, offer, []).values()
            shown[f"{visit.key}: given {number}, {choice.slot.name}"] = part
        slot, size = target.slot, target.measured.size
        grid = self.outliner.sizers.latents.grid(size) if all(size) else (0, 0)
        made = chain.generate(slot, truth.words, grid, self.recipe.sample)
        for caption, offer in (("expected", truth), ("generated", made)):
            *_, part = self.results.shown(slot, offer, chain.known).values()
            shown[f"{visit.key}: {caption} {slot.name} {truth.words}".strip()] = part
        for caption, part in shown.items():
            if isinstance(part, Image) and max(part.size) > _SHOWN_SIDE:
                shown[caption] = ImageOps.contain(part, (_SHOWN_SIDE, _SHOWN_SIDE))
        figures = self.scorer.figures(slot, made, truth)
        return Assessment({f"{slot.name}/{name}": value for name, value in figures.items()}, shown)

    def _serve(self, chain: Chain, request: Request) -> dict[str, Image | str]:
        settings, shown = self.recipe.sample, dict[str, Image | str]()
        for slot, offer in request.given:
            chain.give(slot, offer)
        for step, slot in enumerate(request.targets, start=1):
            is_last = step == len(request.targets)
            plain = {"temperature": 0, "token_guidance": 1} if slot.modality.has_boxes else {}
            pictures = (offer.value for _, offer in chain.known if isinstance(offer.value, Image))
            grid = self.prompter.grid_to_draw(next(pictures, None))
            own = settings if is_last else settings.model_copy(update=plain)
            offer = chain.generate(slot, request.words, grid, own)
            name = f"{slot.name}-{step}" if slot.name in shown else slot.name
            shown |= {
                name + end: p for end, p in self.results.shown(slot, offer, chain.known).items()
            }
            if not is_last:
                chain.keep(slot, offer)
        return shown

    def _chain(self, runner: Runner, entropy: tuple[int, ...]) -> Chain:
        rng = np.random.default_rng(entropy)
        return Chain(runner, self.measurer, self.composer, self.presenter, self.picture, rng)

    def _offers(
        self,
        sample: Sample,
        choices: Sequence[Choice],
        rng: np.random.Generator,
        may_reduce: bool | None = None,
    ) -> dict[Choice, Offer]:
        offered = self.reader.offers(sample, [choice.slot for choice in choices])
        pairs = zip(choices, offered, strict=True)
        return {c: loaded(own[c.offer], sample.files, rng, may_reduce) for c, own in pairs}

    def _statistics(self) -> Tensor:
        """[2, modalities, features]: the means and the deviations of their latents."""
        statistics = torch.tensor([0.0, 1.0])[:, None, None].repeat(
            1, len(self.modalities), self.branches.latent_width
        )
        for number, modality in enumerate(self.modalities.values()):
            if self.recipe.flow.normalize and modality.latent_mean:
                of_channels = torch.tensor([modality.latent_mean, modality.latent_std])
                statistics[:, number] = of_channels.repeat(1, self.architecture.latent_patch**2)
        return statistics
