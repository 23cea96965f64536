"""BAGEL, LLaDA-o and MODUS as their authors release them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from tokenizers.models import BPE

from ds_train.data.chat import Tokenizer
from ds_train.errors import UserError
from ds_train.export.exporter import Exporter
from ds_train.export.folder import Folder
from ds_train.families.backbones import values_of
from ds_train.families.unified import published
from ds_train.families.unified.architecture import LATENT_PATCH, VIT_GRID, Architecture
from ds_train.families.unified.recipe import UnifiedRecipe
from ds_train.nn.flux_autoencoder import flux_weights
from ds_train.nn.vae import Vae
from ds_train.pretrained import fetch, fetch_file, read_json
from ds_train.weights import Weights

_CONFIGS = ("llm_config.json", "vit_config.json")
_TOKENS = ("tokenizer*.json", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.jinja")
_LATENT_GRID = 64


class UnifiedExporter(Exporter[UnifiedRecipe]):
    publishes_ema = True

    @cached_property
    def architecture(self) -> Architecture:
        if self.files:
            return self.family().architecture
        return published.read_architecture(self.recipe.model, str(self.base))

    def published_weights(self, location: str, ema: bool) -> Weights:
        return published.open_release(location, ema)

    def write(self, weights: Weights, out: Folder) -> None:
        # The published loaders never tie the head.
        weights = {published.HEAD: weights[published.EMBEDDINGS], **weights}
        has_codes = any(name.endswith("_pos_embed.embedding") for name in weights)
        if self.recipe.family == "llada_o":
            out.sharded("ema.safetensors", weights, always=True)
        elif self.recipe.family == "modus" or has_codes:
            out.safetensors("model.safetensors", weights)
        else:
            out.safetensors("ema.safetensors", weights)

        if self.is_published:
            names = (
                *_CONFIGS,
                "modalities.json",
                *(() if self.recipe.model.tokenizer else _TOKENS),
            )
            folder = fetch(published.KEY, str(self.base), *names)
            out.copy(file for name in names for file in folder.glob(name))
            config = read_json(folder / "llm_config.json")
            types = dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, out.dtype_name)
            out.json("llm_config.json", config | types)
        else:
            self._write_configs(out)
        if not (out.path / "tokenizer.json").exists() and (family := self.family_or_note(out)):
            _write_tokenizer(family.vocabulary.tokenizer, out)
        try:
            self._write_vae(out)
        except UserError as error:
            if not self.is_published:
                raise
            out.notes.append(f"It has no VAE. {error}")

    def _write_configs(self, out: Folder) -> None:
        language, vision = self.architecture.language, self.architecture.vision
        values: dict[str, Any] = values_of(language)
        values |= {"tie_word_embeddings": False, "dtype": out.dtype_name}
        # The published code is of a time when these two were keys of their own.
        rope = dict(values.pop("rope_parameters"))
        values["rope_theta"] = rope.pop("rope_theta")
        values["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        if self.recipe.family == "llada_o" and language.model_type == "llama":
            values |= {"model_type": "llada", "architectures": ["LLaDAModelLM"]}
        out.json("llm_config.json", values)
        one_more = {"num_hidden_layers": vision.num_hidden_layers + 1}  # loaders drop the last
        out.json("vit_config.json", values_of(vision) | one_more)
        if modalities := self.recipe.model.model_dump(mode="json").get("modalities"):
            out.json("modalities.json", modalities)
        if unusual := ", ".join(self._unusual()):
            out.notes.append(f"The published loader must be told of its settings: {unusual}.")

    def _unusual(self) -> Iterator[str]:
        architecture, model = self.architecture, self.recipe.model
        language = "llama" if self.recipe.family == "llada_o" else "qwen2"
        found_and_assumed: dict[str, tuple[Any, Any]] = {
            "language layers": (architecture.language.model_type, language),
            "experts": (architecture.experts, "mot"),
            "qk_norm": (architecture.qk_norm, True),
            "understanding": (model.understanding, True),
            "generation": (model.generation, True),
            "vision.rope": (architecture.vit_rope, False),
            "vision.grid": (architecture.vit_grid, VIT_GRID),
            "latents.grid": (architecture.latent_grid, _LATENT_GRID),
            "latents.patch_size": (architecture.latent_patch, LATENT_PATCH),
            "interpolate_positions": (architecture.interpolate_positions, False),
        }
        for key, (found, assumed) in found_and_assumed.items():
            if found != assumed:
                yield f"{key}={found}"

    def _write_vae(self, out: Folder) -> None:
        if not self.recipe.model.generation:
            return
        if (settings := self.recipe.encoders.vae) is None:
            out.notes.append("It works on pixels, so it has no VAE.")
            return
        location = settings.path or self.architecture.vae
        if location.endswith(".safetensors"):
            out.copy([fetch_file("encoders.vae.path", location)], as_name="ae.safetensors")
            return
        settings = settings.model_copy(update={"path": location})
        vae = Vae.load(settings, torch.device("cpu"), torch.float32).model
        if weights := flux_weights(vae):
            out.safetensors("ae.safetensors", weights)
        else:
            vae.save_pretrained(out.path / "vae")
            out.notes.append("Its VAE is not of FLUX's kind, and lies in vae/ as diffusers' own.")


def _write_tokenizer(tokenizer: Tokenizer, out: Folder) -> None:
    tokenizer.save_pretrained(out.path)
    if isinstance(model := tokenizer.backend_tokenizer.model, BPE):  # BAGEL's reads these files
        model.save(str(out.path))
        out.json("added_tokens.json", tokenizer.get_added_vocab())
