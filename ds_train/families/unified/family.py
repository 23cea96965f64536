"""What BAGEL and LLaDA-o have in common, as the loop sees it."""

import math
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from ds_train.data.chat import Tokenizer, open_tokenizer
from ds_train.data.images import decode_image
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.errors import UserError
from ds_train.families import backbones
from ds_train.families.unified import published, towers
from ds_train.families.unified.answers import Answers
from ds_train.families.unified.architecture import Architecture, from_recipe
from ds_train.families.unified.batches import SegmentMaker, SourceMeasurer
from ds_train.families.unified.context import Runner
from ds_train.families.unified.documents import Reader, Role, Task
from ds_train.families.unified.drawing import Contexts, Guidance, draw_latents
from ds_train.families.unified.encoders import Clean, Teacher, encode_pictures, teacher_width
from ds_train.families.unified.experts import Layer
from ds_train.families.unified.losses import item_losses, terms_of
from ds_train.families.unified.model import Branches, UnifiedNetwork, initial_value
from ds_train.families.unified.model_schema import PARTS
from ds_train.families.unified.outline import Drawing, Outliner, Sizers, View, Words, count_tokens
from ds_train.families.unified.packing import Batch, Packer
from ds_train.families.unified.prompting import Order, Prompter
from ds_train.families.unified.recipe import UnifiedHeldOut, UnifiedRecipe
from ds_train.families.unified.segments import Segment
from ds_train.families.unified.sizing import Sizer
from ds_train.families.unified.vit import VitLayer, vit_flops
from ds_train.families.unified.vocabulary import Vocabulary
from ds_train.family import Family, Losses, Prompt
from ds_train.nn.decoder import DecoderShape
from ds_train.nn.patches import unpatchify
from ds_train.nn.vae import ImageCodec, Pixels, Vae, to_pictures
from ds_train.nn.visibility import count_pairs
from ds_train.objectives import flow
from ds_train.objectives.tokens import sums_by_sample
from ds_train.recipe.schema import HeldOutSource
from ds_train.recipe.text_schema import BUILTIN_TOKENIZER
from ds_train.weights import Weights

RecipeT = TypeVar("RecipeT", bound=UnifiedRecipe)


class Unified(Family[RecipeT]):
    blocks = (Layer, VitLayer)
    codec: ImageCodec = Pixels()
    teacher: Teacher | None = None
    merges_segments = False

    # What each family decides

    @abstractmethod
    def make_vocabulary(self, tokenizer: Tokenizer) -> Vocabulary: ...

    @abstractmethod
    def make_answers(self) -> Answers: ...

    @abstractmethod
    def write(self, runner: Runner, prompt: Sequence[Segment]) -> list[int]: ...

    # Files

    def load_files(self, folder: Path | None) -> None:
        recipe = self.recipe
        self.architecture, self.vocabulary = self._describe(folder)
        if recipe.encoders.vae and recipe.encoders.vae.path:
            self.architecture = replace(self.architecture, vae=recipe.encoders.vae.path)
        language = self.architecture.language
        backbones.check_length(language, recipe.chat.max_tokens, each_has_a_position=False)
        self.decoder = DecoderShape(language)
        self.branches = branches = self._branches()
        self.outliner = Outliner(
            recipe, self.make_answers(), self._sizers(), has_class_token=bool(branches.reg_width)
        )
        patch = self.architecture.latent_patch
        self.maker = SegmentMaker(self.outliner, self.vocabulary, branches, patch)
        self.packer = Packer(self.architecture, branches, self.merges_segments)
        self.prompter = Prompter(self.maker, self.packer)

    def save_files(self, folder: Path) -> None:
        backbones.save_model_files(folder, self.architecture.to_json(), self.vocabulary.tokenizer)

    # Data

    def measurer_for(self, source: HeldOutSource) -> SourceMeasurer:
        assert isinstance(source, UnifiedHeldOut)
        return SourceMeasurer(self.recipe, self.vocabulary, source.task)

    def cost(self, visit: Visit) -> Cost:
        pieces = self.outliner.outline(visit, visit.rng())
        tokens = count_tokens(pieces)
        views = [math.prod(piece.grid) for piece in pieces if isinstance(piece, View)]
        outputs = sum(p.answer.length for p in pieces if isinstance(p, Words) and p.answer)
        work = self._flops(tokens, tokens**2, outputs, sum(views), sum(n**2 for n in views))
        pictures = len(views) + sum(isinstance(piece, Drawing) for piece in pieces)
        task = Task(visit.measures[0]).name.lower()
        return Cost(tokens, work, task, f"up to {2 ** (tokens - 1).bit_length()} tokens", pictures)

    def encode(self, sample: Sample) -> list[Segment]:
        return self.maker.encode(sample)

    def collate(self, samples: Sequence[Sequence[Segment]]) -> Batch:
        return self.packer.pack(samples)

    def counts(self, batch: Batch) -> Mapping[str, float]:
        terms = terms_of(batch, self.branches)
        return {name: float(term.counts.double().sum()) for name, term in terms.items()}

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

    def backbones(self) -> Mapping[str, Weights]:
        model, found = self.recipe.model, {}
        if model.pretrained and model.language.path:
            with torch.device("meta"):
                language = self.build_model().get_submodule("language_model")
            shapes = {name: tuple(value.shape) for name, value in language.named_parameters()}
            weights = towers.language_weights(model.language.path, shapes, model.copy_expert)
            found["language_model."] = weights
        if model.pretrained and model.vision.path and model.understanding:
            weights = towers.vit_weights(model.vision.path, self.architecture.vit_grid)
            found["vit_model.vision_model."] = weights
        return found

    def load_encoders(self, device: torch.device, dtype: torch.dtype) -> None:
        if (vae := self.recipe.encoders.vae) and self.recipe.model.generation:
            settings = vae.model_copy(update={"path": self.architecture.vae})
            self.codec = Vae.load(settings, device, dtype)
        if alignment := self.recipe.alignment_settings():
            self.teacher = Teacher.load(alignment.teacher, device, dtype)

    def prepare(self, batch: Batch) -> tuple[Batch, Clean]:
        patches = batch.patches._replace(pixels=batch.patches.pixels / 127.5 - 1)
        patch_size = self.architecture.latent_patch
        clean = encode_pictures(batch.pictures, self.codec, patch_size, self.teacher)
        return batch._replace(patches=patches), clean

    def losses(self, model: nn.Module, inputs: tuple[Batch, Clean]) -> Losses:
        (batch, clean), branches = inputs, self.branches
        patches = batch.patches if branches.understanding else None
        latents = clean.noised(batch.pictures) if branches.latent_width else None
        losses = item_losses(model(batch.stream, patches, latents), batch, clean)
        sums, per_sample, binned = {}, {}, {}
        for name, (counts, samples) in terms_of(batch, branches).items():
            weighted = losses[name] * counts
            sums[name] = weighted.sum()
            per_sample[name] = sums_by_sample(weighted, counts, samples, batch.num_samples)
        if "flow" in losses:
            clarity, is_target = 1 - batch.pictures.t, batch.pictures.is_target
            binned["loss_by_time/flow"] = flow.bin_by_time(
                losses["flow"], clarity, counted=is_target
            )
        return Losses(sums, binned, per_sample)

    def loss_weights(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        weights = {"text": self.recipe.text.weight, "flow": self.recipe.flow.weight}
        if alignment := self.recipe.alignment_settings():
            weights |= {"repa": alignment.repa_weight, "reg": alignment.reg_weight}
        return weights

    # Sampling

    def check_prompt(self, prompt: Prompt) -> None:
        if self.prompter.is_drawing(prompt):
            self.prompter.order(prompt, 0)
        else:
            self.prompter.question(prompt)

    def generate(self, model: nn.Module, prompts: Sequence[Prompt]) -> Sequence[Image | str]:
        runner, prompter = Runner(model, self.packer, self.prepare), self.prompter
        return [
            self._draw(runner, prompter.order(prompt, number))
            if prompter.is_drawing(prompt)
            else self.vocabulary.decode(self.write(runner, prompter.question(prompt)))
            for number, prompt in enumerate(prompts)
        ]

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
        return Prompt(texts[-1], picture, "".join(texts[:-1]), "answer"), answer

    def _draw(self, runner: Runner, order: Order) -> Image:
        settings, (conditions, text, start) = self.recipe.sample, order
        given = runner.read(conditions)
        full = runner.read([text], given)
        negative = [self.maker.prompt(settings.negative_prompt)] if settings.negative_prompt else []
        text_alone = runner.read([text]) if conditions else full
        contexts = Contexts(full, runner.read(negative, given), text_alone)
        guidance = Guidance.of(settings, has_image=bool(conditions))
        rows = draw_latents(runner, contexts, start, guidance, settings)
        latents = unpatchify(rows, self.architecture.latent_patch, *start.grid)
        return to_pictures(self.codec.decode(latents))[0]

    def _describe(self, folder: Path | None) -> tuple[Architecture, Vocabulary]:
        model = self.recipe.model
        if folder:
            values, tokenizer = backbones.load_model_files(folder)
            saved = Architecture.from_json(values)
            return saved.agreeing_with(model), self.make_vocabulary(tokenizer)
        if model.init_from:
            architecture = published.read_architecture(model, model.init_from).agreeing_with(model)
        else:
            architecture = from_recipe(model)
        location = model.tokenizer or model.init_from or model.language.path or BUILTIN_TOKENIZER
        vocabulary = self.make_vocabulary(open_tokenizer("model.tokenizer", location))
        language = architecture.language
        if model.init_from and len(vocabulary) > language.vocab_size:
            raise UserError(
                f"model.tokenizer has {len(vocabulary):,} tokens with the markers, but "
                f"{model.init_from} has rows for {language.vocab_size:,}. Name the tokenizer that "
                "it was trained with."
            )
        language.vocab_size = max(language.vocab_size, len(vocabulary))
        return architecture, vocabulary

    def _branches(self) -> Branches:
        recipe, architecture = self.recipe, self.architecture
        channels = recipe.encoders.vae.channels if recipe.encoders.vae else 3
        branches = Branches(
            recipe.model.understanding,
            channels * architecture.latent_patch**2 if recipe.model.generation else 0,
            cuts_understanding="understanding" in recipe.optimizer.freeze,
        )
        if (alignment := recipe.alignment_settings()) is None:
            return branches
        if (alignment.layer or 0) > (depth := architecture.language.num_hidden_layers):
            raise UserError(f"alignment.layer must be one of the model's {depth}, counted from 1.")
        width = teacher_width(alignment.teacher)
        return replace(
            branches,
            repa_width=width if alignment.repa_weight else 0,
            repa_layer=alignment.layer,
            reg_width=width if alignment.reg_weight else 0,
        )

    def _sizers(self) -> Sizers:
        recipe, architecture = self.recipe, self.architecture
        images, model, patch = recipe.images, recipe.model, architecture.vision.patch_size
        stride = recipe.encoders.vae.stride if recipe.encoders.vae else 1
        sizers = Sizers(
            Sizer("images.latents", images.latents, stride * architecture.latent_patch),
            Sizer("images.vit", images.vit, patch),
            Sizer("images.vit_condition", images.vit_condition, patch),
        )
        is_limited = not architecture.interpolate_positions
        if model.generation:
            sizers.latents.check(architecture.latent_grid * is_limited, "model.latents.grid")
        for sizer in sizers[1 : 2 + model.generation] if model.understanding else ():
            sizer.check(architecture.vit_grid * is_limited, "model.vision.grid")
        return sizers

    def _flops(self, tokens: int, pairs: int, outputs: int, patches: int, of_patches: int) -> float:
        # A frozen tower has nothing before it that trains, so it has no backward pass.
        share = 1 if self.recipe.optimizer.peak_lr("vit") else 1 / 3
        vision = share * vit_flops(self.architecture, patches, of_patches) if patches else 0
        return vision + self.decoder.flops(tokens, pairs, outputs)
