"""The recipe keys that define a unified model and its frozen encoders."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ds_train.recipe.family_schema import Tower, VaeSection
from ds_train.recipe.schema import ModelSection
from ds_train.recipe.train_schema import OptimizerSection
from ds_train.recipe.validation import Count, Location, Name, Section, path_alone

Experts = Literal["mot", "mlp", "dense"]

# Each part's parameters, by a pattern of their names. The first that matches applies.
PARTS = {
    "embeddings": r".*(\.embed_tokens\.|_pos_embed\.embedding$)",
    "vit": r"vit_",
    "connector": r"connector\.",
    "head": r".*\.lm_head\.",
    "generation": r".*_moe_gen",
    "understanding": r"language_model\.",
    "alignment": r"repa_|reg_",
    "latents": r"",
}
_FROZEN_BY = {
    "language": ("embeddings", "understanding", "generation", "head"),
    "vit": ("vit",),
    "understanding": ("embeddings", "understanding", "vit", "connector"),
}
_OF_UNDERSTANDING = ("vit_*", "connector.*")
_OF_GENERATION = ("*_moe_gen*", "vae2llm.*", "llm2vae.*", "time_embedder.*", "latent_pos_embed.*")


class VisionTower(Tower):
    scratch_sizes: ClassVar[Mapping[str, int]] = {
        "width": 1152,
        "layers": 27,
        "heads": 16,
        "mlp_width": 4304,
        "patch_size": 14,
    }

    patch_size: Count | None = None
    """Pixels along a side of a patch."""
    grid: Count | None = None
    """Patches along a side of its position tables. By default a pretrained tower's own, or 70."""
    select_layer: Annotated[int, Field(le=-1)] = -2
    """The last layer that is kept, counted from the end."""
    rope: bool | None = None
    """Rotate by row and column, in place of the learned position table. By default false."""


class QwenTower(Tower):
    scratch_sizes: ClassVar[Mapping[str, int]] = {
        "width": 3584,
        "layers": 28,
        "heads": 28,
        "kv_heads": 4,
        "mlp_width": 18_944,
        "vocabulary": 152_064,
    }
    scratch_settings: ClassVar[Mapping[str, object]] = {
        "model_type": "qwen2",
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
    }

    kv_heads: Count | None = None
    """Its key and value heads."""
    vocabulary: Count | None = None
    """Rows of the embeddings. They grow to the tokenizer's."""


class LladaTower(QwenTower):
    scratch_sizes: ClassVar[Mapping[str, int]] = {
        "width": 4096,
        "layers": 32,
        "heads": 32,
        "kv_heads": 32,
        "mlp_width": 12_288,
        "vocabulary": 126_464,
    }
    scratch_settings: ClassVar[Mapping[str, object]] = {
        "model_type": "llama",
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-5,
        "bos_token_id": None,  # Llama's defaults mean nothing in another vocabulary
        "eos_token_id": None,
    }


class LatentsSection(Section):
    patch_size: Count | None = None
    """Latents, or pixels, along a side of a token. By default 2."""
    grid: Count = 64
    """Tokens along a side of the position table."""


class UnifiedModel(ModelSection):
    hub_keys: ClassVar[tuple[str, ...]] = ("init_from", "init_config", "tokenizer")

    init_config: Location | None = None
    """Where the configs, the tokenizer and the VAE are, if `init_from` holds weights alone."""
    language: Annotated[QwenTower, BeforeValidator(path_alone)] = QwenTower()
    vision: Annotated[VisionTower, BeforeValidator(path_alone)] = VisionTower()
    latents: LatentsSection = LatentsSection()
    pretrained: bool = True
    """With false, the towers' paths give their sizes and the tokenizer, but no weights."""
    tokenizer: Location | None = None
    """By default the pretrained model's, or `builtin`, whose tokens are bytes."""
    understanding: bool = True
    """With false, there is no ViT."""
    generation: bool = True
    """With false, there are no latents and no generation expert."""
    experts: Experts | None = None
    """What the generation expert has of its own: its layers (`mot`, the default), only its MLPs and
    final norm (`mlp`), or nothing (`dense`)."""
    copy_expert: bool = True
    """The generation expert starts as a copy of the pretrained language model, not at random."""
    qk_norm: bool | None = None
    """Normalise each head's queries and keys. By default true."""
    interpolate_positions: bool | None = None
    """Spread every image over the whole of the position tables, which then suit any size. By
    default false."""

    def switched_off(self) -> tuple[str, ...]:
        """Patterns of the tensors that this model lacks."""
        off = {_OF_UNDERSTANDING: self.understanding, _OF_GENERATION: self.generation}
        return tuple(
            pattern for patterns, is_on in off.items() if not is_on for pattern in patterns
        )

    def allowed_differences(self) -> tuple[str, ...]:
        optional = ("repa_mlp.*", "reg_*_mlp.*", "*_pos_embed.embedding")
        return (*self.init_allow, *self.switched_off(), *optional)

    @model_validator(mode="after")
    def _a_branch_is_on(self) -> Self:
        if not (self.understanding or self.generation):
            raise ValueError("understanding and generation are both off. Turn one on.")
        return self


class LladaOModel(UnifiedModel):
    language: Annotated[LladaTower, BeforeValidator(path_alone)] = LladaTower()
    mask_token: Name | None = None
    """By default the tokenizer's own, or else `<|mdm_mask|>`. It is added if it is lacking."""


class UnifiedVae(VaeSection):
    path: Location | None = None  # type: ignore[assignment]
    """A diffusers `AutoencoderKL`, a pipeline that has one, or an `ae.safetensors`, also as
    `owner/model/ae.safetensors` on the Hub. By default that of `model.init_from`, or FLUX's."""


class EncodersSection(Section):
    vae: Annotated[UnifiedVae | None, BeforeValidator(path_alone)] = UnifiedVae()
    """With null, the model works on pixels. A path alone stands for the section."""


class UnifiedOptimizer(OptimizerSection):
    freeze: tuple[Literal["language", "vit", "understanding"], ...] = ()
    """Groups of parts to freeze. With `understanding`, no gradient passes through its tokens."""

    def peak_lr(self, part: str) -> float:
        is_frozen = any(part in _FROZEN_BY[group] for group in self.freeze)
        return 0.0 if is_frozen else super().peak_lr(part)

    @model_validator(mode="after")
    def _frozen_parts_have_no_rate(self) -> Self:
        for part, rate in self.part_lr.items():
            if rate and not self.peak_lr(part):
                raise ValueError(
                    f"part_lr gives '{part}' a learning rate, but freeze covers it. Drop one."
                )
        return self
