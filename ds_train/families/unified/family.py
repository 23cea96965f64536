"""What BAGEL and LLaDA-o have in common, as the loop sees it."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Self, TypeVar, get_args

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from ds_train.checkpoint.pretrained import identity
from ds_train.checkpoint.weights import Weights
from ds_train.data.augmentation.images import is_flipped
from ds_train.data.records.tokenizers import Tokenizer
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.data.shards import RowFilter
from ds_train.errors import UserError
from ds_train.families import backbones
from ds_train.families.batched import BatchedFamily
from ds_train.families.unified import assembly, convert, towers
from ds_train.families.unified.cache import UnifiedCacher, with_posteriors
from ds_train.families.unified.data.answers import Answers
from ds_train.families.unified.data.batches import SegmentMaker
from ds_train.families.unified.data.encoders import Encoded, FrozenEncoders
from ds_train.families.unified.data.packing import Batch, Packer
from ds_train.families.unified.data.planning import (
    PlannedLatents,
    SamplePlanner,
    size_of,
)
from ds_train.families.unified.data.segments import Grid, Segment
from ds_train.families.unified.data.sources import DocumentSource, SourceReader
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.generate.images import Guidance, read_contexts, sample_latents
from ds_train.families.unified.generate.prompts import Prompter
from ds_train.families.unified.generate.runner import Runner, SegmentServer
from ds_train.families.unified.generate.text import write_tokens
from ds_train.families.unified.losses import Term, terms_of, unified_losses
from ds_train.families.unified.model.experts import GEN, Layer
from ds_train.families.unified.model.network import UnifiedNetwork, initial_value
from ds_train.families.unified.model.vit import VitLayer, vit_flops
from ds_train.families.unified.preview import show_example
from ds_train.families.unified.recipe import UnifiedRecipe, UnifiedSource
from ds_train.families.unified.recipe.model import PARTS
from ds_train.family import EncoderUse, Losses, Shown
from ds_train.generation.batching import AnyRank, Decoding, Serve
from ds_train.generation.kv_cache import KVCache
from ds_train.generation.prompts import Case, Output, Prompt, as_answer
from ds_train.nn.attention.patterns import count_pairs
from ds_train.nn.decoder import DecoderShape
from ds_train.nn.encoders.vae import vae_identity
from ds_train.recipe.data_schema import Source
from ds_train.recipe.option_schema import Objective

RecipeT = TypeVar("RecipeT", bound=UnifiedRecipe)


class Unified(BatchedFamily[RecipeT]):
    blocks = (Layer, VitLayer)
    adds_tokens = False
    """Whether it may have more tokens than the published checkpoint that it starts from."""

    def __init__(self, recipe: RecipeT, is_training: bool = True) -> None:
        super().__init__(recipe)
        self._is_training = is_training

    @classmethod
    def for_inference(cls, recipe: RecipeT) -> Self:
        return cls(recipe, is_training=False)

    # What each family decides

    @property
    def merges_segments(self) -> bool:
        return False

    @abstractmethod
    def make_vocabulary(self, tokenizer: Tokenizer) -> Vocabulary: ...

    @abstractmethod
    def make_answers(self) -> Answers: ...

    def write(self, prompt: Sequence[Segment], seed: int) -> Decoding[list[int]]:
        context = yield from self.runner.read(prompt)
        return (yield from self._write_after(context, seed))

    # Files

    def load_files(self, folder: Path | None) -> None:
        recipe, self._has_own_files = self.recipe, folder is not None
        self.architecture, self.vocabulary = assembly.describe(
            recipe, folder, self.make_vocabulary, self.adds_tokens
        )
        language = self.architecture.language
        backbones.check_length(language, recipe.chat.max_tokens, each_has_a_position=False)
        shares_layers = recipe.model.generation and self.architecture.experts != "mot"
        if recipe.lora and recipe.lora.dropout and shares_layers:
            raise UserError("lora.dropout needs experts that share no layer. Set it to 0.")
        self.decoder = DecoderShape(language)
        self.branches = branches = assembly.branches(recipe, self.architecture, self._is_training)
        self.architecture = replace(self.architecture, reg_width=branches.reg_width)
        self.planner = SamplePlanner(
            recipe,
            self.make_answers(),
            assembly.sizers(recipe, self.architecture),
            has_class_token=bool(branches.reg_width),
        )
        patch = self.architecture.latent_patch
        self.maker = SegmentMaker(self.planner, self.vocabulary, branches, patch)
        self.packer = Packer(self.architecture, branches, self.merges_segments)
        self.prompter = Prompter(self.maker, self.packer)
        vae = recipe.encoders.vae if recipe.model.generation else None
        vae = vae and vae.model_copy(update={"path": self.architecture.vae})
        self.encoders = FrozenEncoders(vae, patch)

    def save_files(self, folder: Path) -> None:
        backbones.save_model_files(folder, self.architecture.to_json(), self.vocabulary.tokenizer)

    # Data

    def measurer_for(self, source: Source) -> SourceReader:
        assert isinstance(source, UnifiedSource)
        return DocumentSource(self.maker, source)

    def row_filter(self, source: Source) -> RowFilter | None:
        return self.measurer_for(source).row_filter()

    def answers_in(self, source: Source) -> bool:
        assert isinstance(source, UnifiedSource)
        return source.task in ("auto", "answer")

    def cost(self, visit: Visit) -> Cost:
        segments, group, bucket = self.measurer_for(visit.settings).plan(visit)
        size = size_of(segments, self.planner.answers)
        is_merged = self.merges_segments and not any(
            isinstance(s, PlannedLatents) for s in segments
        )
        pairs = size.tokens**2 if is_merged else size.pairs
        work = self._flops(size.tokens, pairs, size.outputs, size.patches, size.patch_pairs)
        return Cost(size.tokens, work, group, bucket or _length_bucket(size.tokens), size.images)

    def remarks(self, sample: Sample) -> Sequence[str]:
        return self.measurer_for(sample.visit.settings).remarks(sample)

    def encode(self, sample: Sample) -> list[Segment]:
        return with_posteriors(sample, self.measurer_for(sample.visit.settings).encode(sample))

    def case(self, sample: Sample) -> Case:
        return self.measurer_for(sample.visit.settings).case(sample)

    def show(self, sample: Sample, encoded: list[Segment]) -> Sequence[Shown]:
        return show_example(self.vocabulary, encoded, is_flipped(sample.visit))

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
        patch_pairs = sum(count * length**2 for count, length in patches.images.runs)
        return self._flops(
            len(stream.positions), pairs, len(stream.outputs), len(patches.places), patch_pairs
        )

    def samples_of_rows(self, batch: Batch) -> Mapping[str, Tensor]:
        stream, lengths = batch.stream, np.array(batch.sample_lengths, np.int64)
        in_attention = torch.from_numpy(np.arange(len(lengths)).repeat(lengths))
        sizes = len(stream.ids), len(stream.ids) + len(batch.patches.places)
        of_ids, of_patches, generated = in_attention[stream.to_attention.inverse].tensor_split(
            sizes
        )
        return {
            GEN: generated,
            r"^language_model\.model\.layers": torch.cat([of_ids, of_patches]),
            r"^vit_model\..*layers": of_patches,
        }

    # Model

    def build_model(self) -> nn.Module:
        return UnifiedNetwork(self.architecture, self.decoder, self.branches)

    def initial_value(self, name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        return initial_value(name, shape, rng)

    def part_of(self, name: str) -> str:
        return next(part for part, pattern in PARTS.items() if re.match(pattern, name))

    def published_weights(self, location: str, ema: bool) -> Weights:
        return convert.open_published(location, ema, self.architecture)

    def adapted(self, weights: Weights) -> Weights:
        rows = self.architecture.language.vocab_size
        tables = weights.keys() & {convert.EMBEDDINGS, convert.HEAD}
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

    # Frozen encoders

    def encoder_identities(self) -> dict[str, str]:
        identities = {"encoders.vae": vae_identity(self.encoders.vae_settings)}
        if teacher := self._teacher(EncoderUse()):
            identities["alignment.teacher"] = identity(teacher)
        return identities

    def cacher(self) -> UnifiedCacher | None:
        cacher = UnifiedCacher(self, self.planner.sizers.latents, self.encoders)
        return cacher if self.has_costly_encoders else None

    def load_encoders(self, device: torch.device, dtype: torch.dtype) -> None:
        self.load_encoders_for(EncoderUse(), device, dtype)

    def sketch_encoders(self, dtype: torch.dtype) -> Mapping[str, nn.Module]:
        return self.sketch_encoders_for(EncoderUse(), dtype)

    def load_encoders_for(self, use: EncoderUse, device: torch.device, dtype: torch.dtype) -> None:
        self.encoders.load(self._teacher(use), use.cache_bytes, device, dtype)
        self.runner = Runner(self.packer, device)

    def sketch_encoders_for(self, use: EncoderUse, dtype: torch.dtype) -> Mapping[str, nn.Module]:
        return self.encoders.load_on_meta(self._teacher(use), dtype)

    @property
    def has_costly_encoders(self) -> bool:
        return self.encoders.vae_settings is not None

    def prepare(self, batch: Batch) -> tuple[Batch, Encoded]:
        patches = batch.patches._replace(pixels=batch.patches.pixels / 127.5 - 1)
        return batch._replace(patches=patches), self.encoders.encode(batch.images)

    def _teacher(self, use: EncoderUse) -> str | None:
        """Where it is, if it is needed."""
        alignment = self.recipe.alignment_settings()
        may_edit = use.has_other_prompts and self.branches.reg_width
        is_needed = self._is_training or may_edit or any(map(self._needs_teacher, use.prompts))
        return alignment.teacher if alignment and is_needed else None

    def _needs_teacher(self, prompt: Prompt) -> bool:
        """Under REG, an image that is edited comes with its class token."""
        return bool(self.branches.reg_width and prompt.image and self.prompter.is_drawing(prompt))

    # Losses

    def losses(self, model: nn.Module, inputs: tuple[Batch, Encoded]) -> Losses:
        return unified_losses(model, *inputs, self.branches, self.terms(inputs[0]))

    def loss_weights(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        weights = {"text": self.recipe.text.weight, "flow": self.recipe.flow.weight}
        if alignment := self.recipe.alignment_settings():
            weights |= {"repa": alignment.repa_weight, "reg": alignment.reg_weight}
        return weights

    def preference_terms(self) -> Mapping[str, Objective]:
        losses = {name: term.loss for name, term in self.terms(self.collate([])).items()}
        return {
            name: kind for name in losses for kind in get_args(Objective) if losses[name] == kind
        }

    # Sampling

    def check_prompt(self, prompt: Prompt) -> None:
        if self.prompter.is_drawing(prompt):
            self.prompter.image_request(prompt, 0)
        else:
            self.prompter.question(prompt)
        if self._needs_teacher(prompt) and not self.recipe.alignment_settings():
            raise UserError(
                "the model was trained with REG, so an edit needs its teacher. Set "
                "alignment.teacher and alignment.reg_weight."
            )

    def server(self, model: nn.Module, any_rank: AnyRank) -> Serve:
        return SegmentServer(model, self.packer, self.prepare, any_rank)

    def decoding(self, prompt: Prompt, seed: int) -> Decoding[Output]:
        runner, settings = self.runner, self.recipe.sample
        if not self.prompter.is_drawing(prompt):
            written = yield from self.write(self.prompter.question(prompt), seed)
            limit = settings.think_tokens if settings.think else settings.max_tokens
            return as_answer(self.vocabulary.decode(written), len(written), limit)
        given, start = self.prompter.image_request(prompt, seed)
        contexts, plan = (yield from read_contexts(runner, given, self.maker, settings)), ""
        if settings.think:  # guidance steers away from the plan too
            plan = self.vocabulary.decode((yield from self._write_after(contexts.full, seed)))
            planned = yield from runner.read([self.maker.prompt(plan)], contexts.full)
            contexts = contexts._replace(full=planned)
        guidance = Guidance.of(settings, has_image=bool(prompt.image))
        rows = yield from sample_latents(runner, contexts, start, guidance, settings)
        image = self.decode_latents(rows, start.grid)
        return {"plan": plan, "image": image} if settings.think else image

    def _write_after(self, context: KVCache, seed: int) -> Decoding[list[int]]:
        settings = self.recipe.sample
        if settings.think:
            settings = settings.model_copy(update={"max_tokens": settings.think_tokens})
        return write_tokens(self.runner, context, self.vocabulary, settings, seed)

    def decode_latents(self, rows: Tensor, grid: Grid) -> Image:
        return self.encoders.decode(rows, grid)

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
