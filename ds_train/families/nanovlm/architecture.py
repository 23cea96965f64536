"""What defines a nanoVLM: its towers' configs, its prompt and image format, and its tokenizer."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from ds_train.data.records.tokenizers import Tokenizer, add_tokens, open_tokenizer, use_chatml
from ds_train.errors import UserError
from ds_train.families.backbones import (
    config_of,
    dense_config,
    siglip_config,
    sizes_in_config,
    values_of,
)
from ds_train.families.nanovlm.recipe import NanoVlmModel
from ds_train.nn.decoder import Config
from ds_train.recipe.family_schema import BUILTIN_TOKENIZER

PLACEHOLDER, GLOBAL_VIEW = "<|image|>", "<|global_image|>"
GRID_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 9) for column in range(1, 9)]


@dataclass(frozen=True)
class Architecture:
    vision: Config
    language: Config
    pixel_shuffle: int
    format: Literal["nanovlm", "smolvlm"]
    pixel_range: tuple[float, float]
    max_side: int
    enlarge: bool

    @property
    def tile_size(self) -> int:
        return self.vision.image_size

    @property
    def grid(self) -> int:
        """Patches along a tile's side."""
        return self.vision.image_size // self.vision.patch_size

    @property
    def tile_tokens(self) -> int:
        return (self.grid // self.pixel_shuffle) ** 2

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"vision": values_of(self.vision), "language": values_of(self.language)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Architecture":
        return cls(**values | {tower: config_of(values[tower]) for tower in ("vision", "language")})


def from_recipe(model: NanoVlmModel) -> tuple[Architecture, Tokenizer]:
    vision, language = siglip_config(model.vision), _language_config(model)
    key = "model.tokenizer" if model.tokenizer else "model.language.path"
    tokenizer = open_tokenizer(key, model.tokenizer or model.language.path or BUILTIN_TOKENIZER)
    add_tokens(tokenizer, [PLACEHOLDER, GLOBAL_VIEW, *GRID_TOKENS])
    use_chatml(tokenizer)
    language.vocab_size = max(language.vocab_size, len(tokenizer))
    architecture = Architecture(
        vision, language, model.pixel_shuffle, "nanovlm", (-1, 1), vision.image_size, enlarge=False
    )
    if not (grid := architecture.grid) or grid % model.pixel_shuffle:
        raise UserError(f"model.pixel_shuffle must divide the {grid} patches along a tile's side.")
    return architecture, tokenizer


def _language_config(model: NanoVlmModel) -> Config:
    if (tower := model.language).path:
        return dense_config("model.language.path", tower.path, None, model.ignore_config_keys)
    return config_of(
        {
            **sizes_in_config(tower),
            "model_type": "llama",
            "vocab_size": 3,  # grows to the tokenizer's
            "rope_theta": 100_000,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": True,
        }
    )
