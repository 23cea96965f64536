"""What BAGEL and LLaDA-o have in common, as the loop sees it."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from ds_train.checkpoint.pretrained import identity
from ds_train.checkpoint.weights import Weights
from ds_train.data.measures import Measurer
from ds_train.data.records.images import decode_image
from ds_train.data.records.tokenizers import Tokenizer
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.errors import UserError
from ds_train.families import backbones
from ds_train.families.unified import assembly, showing
from ds_train.families.unified.caching import UnifiedCacher, with_posteriors
from ds_train.families.unified.convert import published, towers
from ds_train.families.unified.data.answers import Answers
from ds_train.families.unified.data.batches import SegmentMaker, SourceMeasurer
from ds_train.families.unified.data.documents import Reader, Role, Task
from ds_train.families.unified.data.outline import Drawing, Load, Outliner, Piece, load_of
from ds_train.families.unified.data.packing import Batch, Packer
from ds_train.families.unified.data.segments import Grid, Segment
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.generate.context import Runner
from ds_train.families.unified.generate.drawing import Contexts, Guidance, draw_latents
from ds_train.families.unified.generate.prompting import Order, Prompter
from ds_train.families.unified.losses import Term, item_losses, terms_of
from ds_train.families.unified.model.encoders import Clean, Teacher, encode_pictures
from ds_train.families.unified.model.experts import GEN, Layer
from ds_train.families.unified.model.network import UnifiedNetwork, initial_value
from ds_train.families.unified.model.vit import VitLayer, vit_flops
from ds_train.families.unified.model_schema import PARTS
from ds_train.families.unified.recipe import PromptSection, UnifiedHeldOut, UnifiedRecipe
from ds_train.family import Family, Losses, Output, Prompt, Shown
from ds_train.nn.attention.visibility import count_pairs
from ds_train.nn.decoder import DecoderShape
from ds_train.nn.encoders.vae import ImageCodec, Pixels, Vae, to_pictures, vae_identity
from ds_train.nn.patches import unpatchify
from ds_train.objectives import flow
from ds_train.objectives.tokens import sums_by_sample
from ds_train.recipe.data_schema import HeldOutSource
from ds_train.recipe.image_schema import VaeSection

RecipeT = TypeVar("RecipeT", bound=UnifiedRecipe)
_QUESTION = PromptSection(text="", task="answer")


class Unified(Family[RecipeT]):
    blocks = (Layer, VitLayer)
    codec: ImageCodec = Pixels()
    teacher: Teacher | None = None
    _edits_with_class_token = False
    merges_segments = False
    adds_tokens = False
    """Whether it may have more tokens than the published checkpoint that it starts from."""

    # What each family decides

    @abstractmethod
    def make_vocabulary(self, tokenizer: Tokenizer) -> Vocabulary: ...

    @abstractmethod
    def make_answers(self) -> Answers: ...

    @abstractmethod
    def write(self, runner: Runner, prompt: Sequence[Segment]) -> list[int]: ...

    # Files

    def load_files(self, folder: Path | None) -> None:
        recipe, self._has_own_files = self.recipe, folder is not None
        self.architecture, self.vocabulary = assembly.describe(
            recipe, folder, self.make_vocabulary, self.adds_tokens
        )
        language = self.architecture.language
        backbones.check_length(language, recipe.chat.max_tokens, each_has_a_position=False)
        self.decoder = DecoderShape(language)
        self.branches = branches = assembly.branches(recipe, self.architecture, self.is_training)
        self.architecture = replace(self.architecture, reg_width=branches.reg_width)
        self.outliner = Outliner(
            recipe,
            self.make_answers(),
            assembly.sizers(recipe, self.architecture),
            has_class_token=bool(branches.reg_width),
        )
        patch = self.architecture.latent_patch
        self.maker = SegmentMaker(self.outliner, self.vocabulary, branches, patch)
        self.packer = Packer(self.architecture, branches, self.merges_segments)
        self.prompter = Prompter(self.maker, self.packer)

    def save_files(self, folder: Path) -> None:
        backbones.save_model_files(folder, self.architecture.to_json(), self.vocabulary.tokenizer)

    # Data

    def measurer_for(self, source: HeldOutSource) -> Measurer:
        assert isinstance(source, UnifiedHeldOut)
        return SourceMeasurer(self.recipe, self.vocabulary, source.task)

    def cost(self, visit: Visit) -> Cost:
        task = Task(visit.measures[0]).name.lower()
        return self.cost_of(self.outliner.outline(visit, visit.rng()), task)

    def cost_of(self, pieces: Sequence[Piece], task: str) -> Cost:
        load = load_of(pieces, self.outliner.answers)
        work = self._work(load, any(isinstance(piece, Drawing) for piece in pieces))
        return Cost(load.tokens, work, task, _length_bucket(load.tokens), load.pictures)

    def _work(self, load: Load, has_latents: bool) -> float:
        pairs = load.tokens**2 if self.merges_segments and not has_latents else load.pairs
        return self._flops(load.tokens, pairs, load.outputs, load.patches, load.patch_pairs)

    def remarks(self, sample: Sample) -> Sequence[str]:
        if sample.visit.measures[0] != Task.DRAW:
            return ()
        prompt, _ = Reader(sample, self.recipe).entries(Task.DRAW)
        return ["blank"] * (not any(prompt.options))

    def encode(self, sample: Sample) -> list[Segment]:
        return with_posteriors(sample, self.maker.encode(sample))

    def show(self, sample: Sample, encoded: list[Segment]) -> Sequence[Shown]:
        return showing.show(self.vocabulary, encoded)

    def collate(self, samples: Sequence[Sequence[Segment]]) -> Batch:
        return self.packer.pack(samples)

    def counts(self, batch: Batch) -> Mapping[str, float]:
        terms = self.terms(batch)
        return {name: float(term.counts.double().sum()) for name, term in terms.items()}

    def terms(self, batch: Batch) -> dict[str, Term]:
        return terms_of(batch, self.branches)

    def flops(self, batch: Batch) -> float:
        stream, patches = batch.stream, batch.patches
        pairs = count_pairs(stream.visibility.spans)
        patch_pairs = sum(count * length**2 for count, length in patches.pictures.runs)
        return self._flops(
            len(stream.positions), pairs, len(stream.outputs), len(patches.places), patch_pairs
        )

    # Model

    def build_model(self) -> nn.Module:
        return UnifiedNetwork(self.architecture, self.decoder, self.branches)

    def initial_value(self, name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        return initial_value(name, shape, rng)

    def part_of(self, name: str) -> str:
        return next(part for part, pattern in PARTS.items() if re.match(pattern, name))

    def published_weights(self, location: str, ema: bool) -> Weights:
        return published.open_published(location, ema, self.architecture)

    def adapted(self, weights: Weights) -> Weights:
        rows = self.architecture.language.vocab_size
        tables = weights.keys() & {published.EMBEDDINGS, published.HEAD}
        # A release's tokenizer may lack tokens that its loader adds, and whose rows are trained.
        has_codes = any(name.endswith("_pos_embed.embedding") for name in weights)
        are_new = self._has_own_files or (self.adds_tokens and not has_codes)
        added = self.vocabulary.added if are_new else range(0)
        changed = {name: towers.with_mean_rows(weights[name], rows, added) for name in tables}
        if self.recipe.model.copy_expert and not any(GEN in name for name in weights):
            twins = (f"language_model.{name}" for name in self._language_shapes() if GEN in name)
            changed |= {
                name: weights[own] for name in twins if (own := name.replace(GEN, "")) in weights
            }
        return {**weights, **changed}

    def backbones(self) -> Mapping[str, Weights]:
        model, found = self.recipe.model, {}
        if model.pretrained and model.language.path:
            found["language_model."] = towers.language_weights(
                model.language.path,
                self._language_shapes(),
                self.vocabulary.added,
                model.copy_expert,
            )
        if model.pretrained and model.vision.path and model.understanding:
            weights = towers.vit_weights(model.vision.path, self.architecture.vit_grid)
            found["vit_model.vision_model."] = weights
        return found

    @property
    def vae_settings(self) -> VaeSection | None:
        if (vae := self.recipe.encoders.vae) and self.recipe.model.generation:
            return vae.model_copy(update={"path": self.architecture.vae})
        return None

    def encoder_identities(self) -> dict[str, str]:
        identities = {"encoders.vae": vae_identity(self.vae_settings)}
        if self.is_training and (alignment := self.recipe.alignment_settings()):
            identities["alignment.teacher"] = identity(alignment.teacher)
        return identities

    def cacher(self) -> UnifiedCacher | None:
        return UnifiedCacher(self) if self.vae_settings else None

    def load_encoders(self, device: torch.device, dtype: torch.dtype) -> None:
        if settings := self.vae_settings:
            self.codec = Vae.load(settings, device, dtype)
        alignment = self.recipe.alignment_settings()
        if alignment and (self.is_training or self._edits_with_class_token):
            self.teacher = Teacher.load(alignment.teacher, device, dtype)

    def sketch_encoders(self, dtype: torch.dtype) -> Mapping[str, nn.Module]:
        return showing.sketch_encoders(self, dtype)

    @property
    def has_costly_encoders(self) -> bool:
        return self.vae_settings is not None

    def prepare(self, batch: Batch) -> tuple[Batch, Clean]:
        patches = batch.patches._replace(pixels=batch.patches.pixels / 127.5 - 1)
        patch_size = self.architecture.latent_patch
        clean = encode_pictures(
            batch.pictures, self.codec, patch_size, self.teacher, self.encoder_cache
        )
        return batch._replace(patches=patches), clean

    def losses(self, model: nn.Module, inputs: tuple[Batch, Clean]) -> Losses:
        (batch, clean), branches = inputs, self.branches
        patches = batch.patches if branches.understanding else None
        latents = clean.noised(batch.pictures) if branches.latent_width else None
        losses = item_losses(model(batch.stream, patches, latents), batch, clean)
        sums, per_sample, binned = {}, {}, {}
        for name, (loss, counts, samples) in self.terms(batch).items():
            weighted = losses[loss] * counts
            sums[name] = weighted.sum()
            per_sample[name] = sums_by_sample(weighted, counts, samples, batch.num_samples)
            if loss == "flow":
                bins = flow.bin_by_time(losses[loss], 1 - batch.pictures.t, counted=counts > 0)
                binned[f"loss_by_time/{name}"] = bins
        return Losses(sums, binned, per_sample)

    def loss_weights(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        weights = {"text": self.recipe.text.weight, "flow": self.recipe.flow.weight}
        if alignment := self.recipe.alignment_settings():
            weights |= {"repa": alignment.repa_weight, "reg": alignment.reg_weight}
        return weights

    # Sampling

    def check_prompt(self, prompt: Prompt) -> None:
        if not self.prompter.is_drawing(prompt):
            self.prompter.question(prompt)
        elif self.prompter.order(prompt, 0).conditions and self.branches.reg_width:
            if not self.recipe.alignment_settings():
                raise UserError(
                    "the model was trained with REG, so an edit needs its teacher. Set "
                    "alignment.teacher and alignment.reg_weight."
                )
            self._edits_with_class_token = True

    def generate(self, model: nn.Module, prompts: Sequence[Prompt]) -> Sequence[Output]:
        runner = Runner(model, self.packer, self.prepare)
        return [self.generate_one(runner, prompt, number) for number, prompt in enumerate(prompts)]

    def generate_one(self, runner: Runner, prompt: Prompt, number: int) -> Output:
        if self.prompter.is_drawing(prompt):
            return self._draw(runner, self.prompter.order(prompt, number))
        return self.vocabulary.decode(self.write(runner, self.prompter.question(prompt)))

    def example(self, sample: Sample) -> tuple[Prompt, str] | None:
        if sample.visit.measures[0] != Task.ANSWER:
            return None
        entries = Reader(sample, self.recipe).entries(Task.ANSWER)
        roles = [role for role, _ in entries]
        *asked, (_, (answer,)) = entries[: roles.index(Role.ANSWER) + 1]
        texts = [options[0] for role, options in asked if role == Role.PROMPT]
        fields = [field for role, options in asked if not role.is_text for field in options]
        if len(fields) > 1 or len(texts) not in (1, 2):
            return None
        picture = decode_image(sample.files[fields[0]]) if fields else None
        return Prompt(texts[-1], picture, "".join(texts[:-1]), _QUESTION), answer

    def _draw(self, runner: Runner, order: Order) -> Image:
        settings, (conditions, text, start) = self.recipe.sample, order
        given = runner.read(conditions)
        full = runner.read([text], given)
        negative = [self.maker.prompt(settings.negative_prompt)] if settings.negative_prompt else []
        text_alone = runner.read([text]) if conditions else full
        contexts = Contexts(full, runner.read(negative, given), text_alone)
        guidance = Guidance.of(settings, has_image=bool(conditions))
        return self.picture(draw_latents(runner, contexts, start, guidance, settings), start.grid)

    def picture(self, rows: Tensor, grid: Grid) -> Image:
        latents = unpatchify(rows, self.architecture.latent_patch, *grid)
        return to_pictures(self.codec.decode(latents))[0]

    def _language_shapes(self) -> towers.Shapes:
        with torch.device("meta"):
            language = self.build_model().get_submodule("language_model")
        return {name: tuple(value.shape) for name, value in language.named_parameters()}

    def _flops(self, tokens: int, pairs: int, outputs: int, patches: int, of_patches: int) -> float:
        # A frozen tower has nothing before it that trains, so it has no backward pass.
        share = 1 if self.recipe.optimizer.peak_lr("vit") else 1 / 3
        vision = share * vit_flops(self.architecture, patches, of_patches)
        return vision + self.decoder.flops(tokens, pairs, outputs)


@cache
def _length_bucket(tokens: int) -> str:
    return f"up to {2 ** (tokens - 1).bit_length()} tokens"
