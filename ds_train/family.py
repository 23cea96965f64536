"""What the loop asks of a model family.

A sample passes through `measure` (once ever), `cost` (planning, on every rank), `encode` and
`collate` (in a loader process), then `prepare` and `losses` (on the device).

Ranks stay in lock-step by one rule: `losses` calls the same modules in the same order whatever the
batch holds, with zero rows for what is absent, and every output reaches a sum. The loop does the
rest: a rank that has run out of samples gets `collate([])`.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from ds_train.checkpoint.description import read_description
from ds_train.checkpoint.weights import Weights, open_model_weights
from ds_train.data.encoded import Cacher
from ds_train.data.index import Measurer
from ds_train.data.records.captions import DEFAULT_FIELDS, find_captions
from ds_train.data.records.images import decode_image, main_image
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.data.shards import CountPieces, RowFilter
from ds_train.errors import SkipSample, UserError
from ds_train.generation.batching import AnyRank
from ds_train.generation.prompts import Case, Output, Prompt
from ds_train.recipe.data_schema import Source
from ds_train.recipe.option_schema import Objective
from ds_train.recipe.schema import Recipe
from ds_train.recipe.validation import Section

__all__ = [
    "Assessment",
    "Cost",
    "Family",
    "Losses",
    "Prompt",
    "Recipe",
    "Sample",
    "Section",
    "Shown",
    "SkipSample",
    "UserError",
    "Visit",
    "captioned_picture",
]

RecipeT = TypeVar("RecipeT", bound=Recipe)


@dataclass(frozen=True)
class Losses:
    sums: Mapping[str, Tensor]
    """Each loss term, summed over the micro-batch. The loop divides by the step's `counts`."""
    binned: Mapping[str, Tensor] = field(default_factory=dict)
    """For the log alone: [2, bins] sums and counts. Every batch gives the same names."""
    per_sample: Mapping[str, Tensor] = field(default_factory=dict)
    """For each source's loss in the log, and for its `loss_weight`: every term's [2, samples] sums
    and counts, in the order in which `collate` got the samples."""


@dataclass(frozen=True)
class Assessment:
    """What the model made of a validation sample."""

    figures: Mapping[str, float]
    """Validation logs each one's mean over the samples that have it."""
    shown: Mapping[str, Image | str]
    """By caption."""


@dataclass(frozen=True)
class Shown:
    """A piece of an encoded sample, for the page of `ds-train check`. Texts in a row are joined."""

    content: Image | str
    has_loss: bool = False
    is_masked: bool = False
    """The model gets mask tokens in its place."""
    note: str = ""
    is_common: bool = False
    """Many samples begin with this text, so the page states it once, under the `note`."""
    is_heading: bool = False
    """Its `note` names what follows."""


@dataclass(frozen=True)
class EncoderUse:
    """What a command will ask of the frozen encoders. Internal."""

    prompts: Sequence[Prompt] = ()
    """All that will be generated from..."""
    has_other_prompts: bool = False
    """...unless more will come, which are not known yet."""
    is_cached: bool = False
    """Whether every sample comes from `ds-train cache`."""
    cache_bytes: float = 0
    """Host memory in which to keep their outputs."""


def captioned_picture(sample: Sample, recipe: Recipe) -> tuple[Image, list[str]]:
    """A sample's upright RGB image and its captions, in any layout. May raise `SkipSample`."""
    image = decode_image(sample.files[main_image(sample.visit.members, recipe.data.max_pixels)])
    return image, find_captions(sample.files, DEFAULT_FIELDS)[1]


class Family(ABC, Generic[RecipeT]):
    """Eight methods are required, and come first."""

    recipe_type: ClassVar[type[Recipe]] = Recipe
    blocks: ClassVar[tuple[type[nn.Module], ...]] = ()
    """Repeated layers. ZeRO-3 gathers each as one unit, and activation checkpointing wraps each.
    A block takes its hidden states as its first positional argument."""

    picture_columns: tuple[str, ...] = ()
    """A table's columns whose images it tells apart: `depth` gives the file `depth.png`."""

    def __init__(self, recipe: RecipeT) -> None:
        self.recipe = recipe

    # Required: from a sample to a micro-batch

    @abstractmethod
    def cost(self, visit: Visit) -> Cost:
        """What a sample will take, from its index entry alone. May raise `SkipSample`."""

    @abstractmethod
    def encode(self, sample: Sample) -> Any:
        """Decodes a sample and makes its random choices, from `sample.visit.rng()` alone.

        May raise `SkipSample`.
        """

    @abstractmethod
    def collate(self, samples: Sequence[Any]) -> Any:
        """Joins any number of encoded samples, even none, into a batch.

        Tensors inside tuples, named tuples, lists and dicts are moved to the device.
        """

    @abstractmethod
    def counts(self, batch: Any) -> Mapping[str, float]:
        """The batch's share of each loss term's denominator. Every batch gives the same names."""

    @abstractmethod
    def flops(self, batch: Any) -> float:
        """The trained model's floating-point operations, forward and backward."""

    # Required: the model and its losses

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The trained model. It is partitioned while it is built, so leave its weights alone."""

    @abstractmethod
    def initial_value(self, name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        """A parameter's value when training from scratch, in fp32 on the CPU."""

    @abstractmethod
    def losses(self, model: nn.Module, inputs: Any) -> Losses:
        """Calls `model` once. Its weights exist only inside that call."""

    # Optional: parts, loss weights and files

    def part_of(self, name: str) -> str:
        """Which of the recipe's `parts` a parameter belongs to."""
        return self.recipe.parts[0]

    def loss_weights(self, counts: Mapping[str, float]) -> Mapping[str, float | None]:
        """The weight of each term's mean in the total, given the whole step's counts.

        With None, a term is no loss, and is logged under its own name.
        """
        return dict.fromkeys(counts, 1.0)

    def preference_terms(self) -> Mapping[str, Objective]:
        """For preference tuning: the terms of `Losses.per_sample` that rank a sample. A `text`
        term's sum is its negative log-likelihood, and a `flow` term's mean is its error."""
        return {}

    def load_files(self, folder: Path | None) -> None:
        """Reads what defines the model beyond the recipe, such as a tokenizer. It is called first.

        `folder` holds what `save_files` wrote, if the weights will come from a checkpoint.
        """

    def save_files(self, folder: Path) -> None:
        """Writes those files to a checkpoint's empty folder, so that it stands on its own."""

    def adapted(self, weights: Weights) -> Weights:
        """Fits the weights of `model.init_from` to the model, as by adding new tokens' rows."""
        return weights

    # Optional: more about the data

    def measure_key(self) -> str | None:
        """Everything that `measure` depends on, as text, with a version to raise when its code
        changes. With None, nothing is measured."""
        return None

    def measure(self, sample: Sample) -> Sequence[int]:
        """What `cost` needs that the index lacks, such as a text's length in tokens.

        It is cached, and comes back as `visit.measures`. The sample lacks its images' files, and
        makes no random choices. May raise `SkipSample`.
        """
        return ()

    def measurer_for(self, source: Source) -> Measurer:
        """What measures this source, if its keys change how a sample is read."""
        return self

    def show(self, sample: Sample, encoded: Any) -> Sequence[Shown] | None:
        """What the model will see of it, in order. With None, its files are shown as they are."""
        return None

    # Optional: frozen encoders

    def load_encoders(self, device: torch.device, dtype: torch.dtype) -> None:
        """Loads the frozen encoders, which stay outside the engine and out of checkpoints."""

    def prepare(self, batch: Any) -> Any:
        """Runs the frozen encoders, without gradients."""
        return batch

    def sketch_encoders(self, dtype: torch.dtype) -> Mapping[str, nn.Module]:
        """`load_encoders` on the meta device and from configs alone, for `ds-train check`.

        Returns them by name.
        """
        return {}

    def encoder_identities(self) -> dict[str, str]:
        """By recipe key, a text that tells each frozen encoder from any other, wherever it lies.

        A run is not resumed with another.
        """
        return {}

    # Optional: generation, and validation by it

    def generate(self, model: nn.Module, prompts: Sequence[Prompt]) -> Sequence[Output]:
        """An output per prompt, as the recipe's `sample` section says. All ranks do the same."""
        raise UserError(f"the family {self.recipe.family} has no sampler.")

    def check_prompt(self, prompt: Prompt) -> None:
        """Raises `UserError` for what `generate` could not take, before any time is spent."""

    def example(self, sample: Sample) -> tuple[Prompt, str] | None:
        """A validation sample's question and its answer, to show beside the model's answer."""
        return None

    def start_assessing(self) -> int:
        """Loads what `assess` needs, and returns how many samples of each source it wants."""
        return 0

    def assess(self, model: nn.Module, sample: Sample) -> Assessment | None:
        """Generates a validation sample's target, and scores it. All ranks do the same."""
        return None

    # Internal: for the bundled families, and free to change

    is_batched: ClassVar[bool] = False
    """Whether ranks can generate for different prompts, with their own seeds and conversations."""

    def implements(self, name: str) -> bool:
        """Whether it has its own version of an optional method."""
        return getattr(type(self), name) is not getattr(Family, name)

    def generate_share(
        self, model: nn.Module, prompts: Iterable[Prompt], any_rank: AnyRank
    ) -> Iterator[Output]:
        """As they come. If it `is_batched`, each rank may have prompts of its own."""
        recipe, waiting = self.recipe, iter(prompts)
        while batch := list(itertools.islice(waiting, recipe.sample.batch_size)):
            outputs = dict[int, Output]()
            for seed in dict.fromkeys(prompt.seed for prompt in batch):
                own = {n: prompt for n, prompt in enumerate(batch) if prompt.seed == seed}
                if seed is not None:  # `generate` knows of one seed, the recipe's
                    settings = recipe.sample.model_copy(update={"seed": seed})
                    self.recipe = recipe.model_copy(update={"sample": settings})
                try:
                    outputs |= zip(own, self.generate(model, [*own.values()]), strict=True)
                finally:
                    self.recipe = recipe
            yield from (outputs[number] for number in range(len(batch)))

    def assess_share(
        self, model: nn.Module, samples: Sequence[Sample], any_rank: AnyRank
    ) -> Sequence[Assessment | SkipSample | None]:
        """The same for `assess`."""
        assessments = list[Assessment | SkipSample | None]()
        for sample in samples:
            try:
                assessments.append(self.assess(model, sample))
            except SkipSample as reason:
                assessments.append(reason)
        return assessments

    def assessed_figures(self) -> Sequence[str] | None:
        """The names that `assess` may give. With None, they are not known."""
        return None if self.implements("assess") else ()

    def case(self, sample: Sample) -> Case:
        """It also gets samples that `measure` refused, for lacking an answer. May skip them."""
        if sample.visit.problem:
            raise SkipSample(sample.visit.problem)
        if example := self.example(sample):
            return Case(*example)
        return Case(Prompt(find_captions(sample.files, DEFAULT_FIELDS)[1][0]))

    @classmethod
    def for_inference(cls, recipe: RecipeT) -> Self:
        """For `ds-train sample` and `export`, which may need less than training."""
        return cls(recipe)

    def published_weights(self, location: str, ema: bool) -> Weights:
        """Opens weights that are no checkpoint, under the model's own parameter names.

        As it is, it opens the family's exports.
        """
        key = "model.init_from"
        if read_description(key, location) is None:
            raise UserError(f"{key}: {location} is not a ds_train run, checkpoint or export.")
        if ema:
            raise UserError(f"model.init_ema: {location} has no EMA. Set it to false.")
        return open_model_weights(key, location)

    def backbones(self) -> Mapping[str, Weights]:
        """Without `model.init_from`: pretrained weights, by the prefix of the module they fill.

        Rows that a tensor lacks, as those of new tokens, take their `initial_value`.
        """
        return {}

    def samples_of_rows(self, batch: Any) -> Mapping[str, Tensor]:
        """For LoRA dropout: the sample of each row that a layer in the blocks gets, by its place
        in `collate`. Each key is a regular expression, and the first in a layer's name applies."""
        return {}

    def row_filter(self, source: Source) -> RowFilter | None:
        """Leaves out rows that would only be skipped, and cost the source its share."""
        return None

    def answers_in(self, source: Source) -> bool:
        """Whether a pair of texts in this source would be read as answers."""
        return "text" in self.preference_terms().values()

    def splitter(self) -> CountPieces | None:
        """Makes several samples of a long row. They come with their `Visit.piece`."""
        return None

    def remarks(self, sample: Sample) -> Sequence[str]:
        """For the start-up summary: what its captions are, such as "blank"."""
        return ()

    def load_encoders_for(self, use: EncoderUse, device: torch.device, dtype: torch.dtype) -> None:
        """What every command calls. An override loads no more than `use` needs."""
        self.load_encoders(device, dtype)

    def sketch_encoders_for(self, use: EncoderUse, dtype: torch.dtype) -> Mapping[str, nn.Module]:
        return self.sketch_encoders(dtype)

    @property
    def has_costly_encoders(self) -> bool:
        """Whether `prepare` would gain from `EncoderUse.cache_bytes`."""
        return False

    def cacher(self) -> Cacher | None:
        """What stores the frozen encoders' outputs, for `ds-train cache`."""
        return None
