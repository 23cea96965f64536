"""LLaDA2's recipe keys, and the sizes that follow from them."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from ds_train.data.records import columns
from ds_train.recipe.family_schema import BlockSampleSection, ChatSection
from ds_train.recipe.schema import ModelSection, Recipe
from ds_train.recipe.validation import (
    Count,
    Fraction,
    Location,
    Name,
    NonNegative,
    Positive,
    Section,
    Whole,
)


@dataclass(frozen=True)
class Sizes:
    width: int
    layers: int
    heads: int
    mlp_width: int
    expert_width: int
    kv_heads: int = 4
    head_dim: int = 128
    experts: int = 256
    experts_per_token: int = 8
    expert_groups: int = 8
    groups_per_token: int = 4
    dense_layers: int = 1
    vocabulary: int = 157_184


SIZES = {
    "mini": Sizes(2048, 20, 16, 5120, 512),
    "flash": Sizes(4096, 32, 32, 9216, 1024),
    "tiny": Sizes(
        64,
        3,
        4,
        128,
        32,
        kv_heads=2,
        head_dim=16,
        experts=8,
        experts_per_token=2,
        expert_groups=2,
        groups_per_token=1,
        vocabulary=1,
    ),
}
_GSM8K, _GSM8K_ROWS = "openai/gsm8k", 7473


class Llada2Model(ModelSection):
    hub_keys: ClassVar[tuple[str, ...]] = ("init_from", "backbone", "tokenizer")

    backbone: Location | None = None
    """A dense pretrained language model, in place of the mixture of experts."""
    pretrained: bool = True
    """With false, the backbone gives its sizes and its tokenizer, but no weights."""
    tokenizer: Location | None = None
    """By default the pretrained model's, or else `builtin`, whose tokens are bytes."""
    mask_token: Name | None = None
    """By default the tokenizer's own, or else `<|mask|>`. It is added if the tokenizer lacks it."""
    size: Literal["mini", "flash", "tiny"] = "mini"
    """A preset for training from scratch. Each size key that is set changes one of its values."""
    width: Count | None = None
    """The size of a token's state."""
    layers: Count | None = None
    """The decoder's blocks."""
    heads: Count | None = None
    """Attention heads."""
    kv_heads: Count | None = None
    """Key and value heads."""
    head_dim: Count | None = None
    """The size of a head."""
    mlp_width: Count | None = None
    """The hidden size of the dense layers' MLPs."""
    dense_layers: Whole | None = None
    """How many of the first layers have no experts."""
    expert_width: Count | None = None
    """The hidden size of an expert."""
    experts: Count | None = None
    """Routed experts in a layer. One more is shared."""
    experts_per_token: Count | None = None
    """How many of them a token uses."""
    expert_groups: Count | None = None
    """The groups that they form."""
    groups_per_token: Count | None = None
    """A token's experts come from this many of its best groups."""
    vocabulary: Count | None = None
    """Rows of the embeddings. They grow to the tokenizer's."""

    def sizes(self) -> Sizes:
        return replace(SIZES[self.size], **self._given_sizes())

    def _given_sizes(self) -> dict[str, int]:
        return self.model_dump(include={field.name for field in fields(Sizes)}, exclude_none=True)

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.backbone and (given := list(self._given_sizes())):
            raise ValueError(f"a backbone has its own {given[0]}. Remove it, or the backbone.")
        sizes = self.sizes()
        if sizes.heads % sizes.kv_heads or sizes.head_dim % 4:
            raise ValueError("kv_heads must divide heads, and head_dim must be a multiple of 4.")
        per_group, left_over = divmod(sizes.experts, sizes.expert_groups)
        if left_over or per_group < 2 or sizes.groups_per_token > sizes.expert_groups:
            raise ValueError(
                f"experts ({sizes.experts}) must make expert_groups ({sizes.expert_groups}) groups "
                "of two or more, of which groups_per_token are chosen."
            )
        if sizes.experts_per_token > (within := per_group * sizes.groups_per_token):
            raise ValueError(f"experts_per_token exceeds the {within} in a token's groups.")
        return self


class Llada2Chat(ChatSection):
    max_tokens: Count = 2048
    """The longest sample, with its EOS padding. Plain text is split into pieces of this length."""
    plain_text: bool = True
    """Learn a sample that is one text, and no conversation. With false, it is skipped."""


class BlockStage(Section):
    block_size: Count
    """Tokens per block. At `chat.max_tokens` it is full attention, without a clean copy."""
    steps: Count
    """How long it lasts."""


class EditingSection(Section):
    replaced: tuple[Fraction, Fraction] = (0.0, 0.3)
    """The range from which each sample takes the share of its visible tokens that are replaced."""
    weight: Positive = 1.0
    """The weight of the mean loss of the visible tokens."""

    @model_validator(mode="after")
    def _some_are_replaced(self) -> Self:
        if self.replaced[0] > self.replaced[1] or not self.replaced[1]:
            raise ValueError("replaced must run from low to high, and reach above 0.")
        return self


class DiffusionSection(Section):
    attention: Literal["block", "full"] = "block"
    """Block diffusion, or one noisy sequence in which every token sees every other."""
    block_size: Count = 32
    """Tokens per block, counted from the start of the prompt."""
    block_schedule: tuple[BlockStage, ...] = ()
    """Other sizes, with which the run begins. Validation and decoding always take `block_size`."""
    labels: Literal["same", "shifted"] = "same"
    """Whether a position predicts its own token, or the next, as a causal backbone already does."""
    noise: tuple[Fraction, Fraction] = (0.3, 0.8)
    """The range from which each sample takes its mask rate."""
    weighting: Literal["none", "inverse_rate"] = "none"
    """With `inverse_rate`, a masked token weighs 1/t for the mask rate t, and the mean is over all
    tokens that could be masked. Preference tuning always does so."""
    complementary: bool = False
    """Also train on each sample with the inverse mask, so that every token is scored once."""
    editing: EditingSection | None = None
    """Also learn to restore replaced tokens, as LLaDA2.1 does."""
    mask_noise: NonNegative = 0.0
    """The deviation of Gaussian noise on the embeddings of masked tokens, in the first step. It is
    for a new mask token, whose embedding may be near zero."""
    mask_noise_steps: Count = 100
    """That noise falls in a line to nothing over so many steps."""
    confidence: NonNegative = 0.0
    """The weight of the entropy of correct predictions, which lets decoding commit more at once."""
    fill: Literal["block", "full"] = "block"
    """Padding follows the answer up to a block boundary, or up to `chat.max_tokens`."""
    fill_token: Literal["pad", "eos"] = "pad"
    """What `full` pads with: the tokenizer's pad token if it has one, as published, or its end
    token. `block` always takes the end token."""
    fill_blocks: Whole = 0
    """Whole blocks of padding beyond that boundary."""

    @property
    def num_copies(self) -> int:
        """The noisy ones of each sample."""
        return 1 + self.complementary + bool(self.editing)

    def scheduled_size(self, step: int | None) -> int | None:
        """After so many steps. None once `block_size` applies."""
        if step is None:
            return None
        ends = itertools.accumulate(stage.steps for stage in self.block_schedule)
        stages = zip(self.block_schedule, ends, strict=True)
        return next((stage.block_size for stage, end in stages if step < end), None)

    def mask_noise_at(self, step: int | None) -> float:
        return 0.0 if step is None else self.mask_noise * max(1 - step / self.mask_noise_steps, 0)

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.block_schedule and self.attention == "full":
            raise ValueError("block_schedule needs 'attention: block'.")
        if self.noise[0] > self.noise[1]:
            raise ValueError("noise must run from low to high.")
        if self.fill == "full" and self.fill_blocks:
            raise ValueError("fill_blocks needs 'fill: block'.")
        return self


class Llada2Recipe(Recipe):
    weighs_samples: ClassVar[bool] = True
    may_route: ClassVar[bool] = True
    parts: ClassVar[tuple[str, ...]] = (
        "embeddings",
        "attention",
        "mlp",
        "experts",
        "router",
        "norms",
    )

    model: Llada2Model = Llada2Model()
    chat: Llada2Chat = Llada2Chat()
    diffusion: DiffusionSection = DiffusionSection()
    sample: BlockSampleSection = BlockSampleSection()

    def columns_read(self) -> Collection[str]:
        return columns.OF_CONVERSATIONS

    def presets(self) -> Mapping[str, Sequence[str]]:
        known = {
            f"inclusionAI/LLaDA{release}-{size}": [f"model={{init_from: null, size: {size}}}"]
            for release in ("2.0", "2.1")
            for size in ("mini", "flash")
        }
        # Padded to the full length, any samples cost what GSM8K's do.
        if self.diffusion.fill == "full" and [s.path for s in self.data.sources] == [_GSM8K]:
            rows = self.data.sources[0].limit or _GSM8K_ROWS
            stand_in = f"data.sources=[{{path: 'builtin:sorting', limit: {rows}}}]"
            unread = "validation.sources=[{path: 'builtin:sorting', limit: 1}]"
            known[f"datasets/{_GSM8K}"] = [stand_in, *([unread] if self.validation.sources else [])]
        return known

    @classmethod
    def opens(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in ("llada2_moe", "llada2_moe_veomni")
