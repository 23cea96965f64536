"""BAGEL, LLaDA-o and MODUS as their authors release them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from tokenizers.models import BPE

from ds_train.checkpoint.description import Description, read_description
from ds_train.checkpoint.export.exporter import Exporter
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.pretrained import fetch_file, find_files, read_config
from ds_train.checkpoint.weights import Weights
from ds_train.data.records.tokenizers import Tokenizer
from ds_train.errors import UserError
from ds_train.families.backbones import values_of
from ds_train.families.config_keys import KnownKeys
from ds_train.families.unified import convert
from ds_train.families.unified.model.architecture import (
    LATENT_PATCH,
    VIT_GRID,
    Architecture,
    language_keys,
)
from ds_train.families.unified.recipe import UnifiedRecipe
from ds_train.nn.encoders.flux_autoencoder import flux_weights
from ds_train.nn.encoders.vae import Vae

_LATENT_GRID = 64


class UnifiedExporter(Exporter[UnifiedRecipe]):
    publishes_ema = True

    @cached_property
    def architecture(self) -> Architecture:
        if self.files or not self.base:
            return self.family().architecture
        return convert.read_architecture(self.recipe.model, str(self.base))

    def published_weights(self, location: str, ema: bool) -> Weights:
        return convert.open_release(location, ema)

    def write(self, weights: Weights, out: ExportFolder) -> None:
        # The published loaders never tie the head.
        weights = {convert.HEAD: weights[convert.EMBEDDINGS], **weights}
        has_codes = any(name.endswith("_pos_embed.embedding") for name in weights)
        if self.recipe.family == "llada_o":
            out.sharded("ema.safetensors", weights, always=True)
        elif self.recipe.family == "modus" or has_codes:
            out.safetensors("model.safetensors", weights)
        else:
            out.safetensors("ema.safetensors", weights)

        self._write_configs(out)
        if family := self.family_or_note(out):
            _write_tokenizer(family.vocabulary.tokenizer, out)
        try:
            self._write_vae(out)
        except UserError as error:
            if not self.is_published:
                raise
            out.notes.append(f"It has no VAE. {error}")

    def description(self, out: ExportFolder) -> Description | None:
        """A release does not say whether it is BAGEL or MODUS, and so neither can its copy."""
        if self.is_published and not read_description(convert.KEY, str(self.base)):
            return None
        if description := super().description(out):
            values = description.recipe
            if vae := values["encoders"]["vae"]:
                vae |= {"path": None, "subfolder": "vae"}
            if (settings := self.recipe.alignment_settings()) and not settings.hub_names():
                del values["alignment"]  # sampling asks for a local teacher if it needs one
            description.architecture = {n: getattr(self.architecture, n) for n in convert.DESCRIBED}
        return description

    def _write_configs(self, out: ExportFolder) -> None:
        language, vision = self.architecture.language, self.architecture.vision
        values = _known(values_of(language), language_keys(language.model_type))
        values |= {"tie_word_embeddings": False, "dtype": out.dtype_name}
        # The published code is of a time when these were keys of their own.
        values["torch_dtype"] = out.dtype_name
        rope = dict(values.pop("rope_parameters"))
        values["rope_theta"] = rope.pop("rope_theta")
        values["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        if self.recipe.family == "llada_o" and language.model_type == "llama":
            values |= {"model_type": "llada", "architectures": ["LLaDAModelLM"]}
        out.json("llm_config.json", values)
        vit = _known(values_of(vision), convert.vision_keys())
        vit["image_size"] = self.architecture.vit_grid * vision.patch_size  # it sizes their table
        one_more = {"num_hidden_layers": vision.num_hidden_layers + 1}  # loaders drop the last
        out.json("vit_config.json", vit | one_more)
        if self.recipe.family == "bagel":
            self._write_serving_configs(values, vit, out)
        if modalities := self.recipe.model.model_dump(mode="json").get("modalities"):
            out.json("modalities.json", modalities)
        elif self.is_published and find_files(convert.KEY, str(self.base), "modalities.json"):
            out.json("modalities.json", read_config(convert.KEY, str(self.base), "modalities.json"))
        if unusual := ", ".join(self._unusual()):
            out.notes.append(f"The published loader must be told of its settings: {unusual}.")

    def _write_serving_configs(
        self, language: dict[str, Any], vit: dict[str, Any], out: ExportFolder
    ) -> None:
        """The release's two files for vLLM, which builds as many ViT layers as they state."""
        architecture, model, vae = self.architecture, self.recipe.model, self.recipe.encoders.vae
        config = {
            "architectures": ["BagelForConditionalGeneration"],
            "model_type": "bagel",
            "visual_und": model.understanding,
            "visual_gen": model.generation,
            "llm_config": language | {"qk_norm": architecture.qk_norm},
            "vit_config": vit,
            "vae_config": {
                "z_channels": vae.channels if vae else 3,
                "downsample": vae.stride if vae else 1,
            },
            "latent_patch_size": architecture.latent_patch,
            "max_latent_size": architecture.latent_grid,
            "vit_max_num_patch_per_side": architecture.vit_grid,
            "connector_act": "gelu_pytorch_tanh",
            "interpolate_pos": architecture.interpolate_positions,
            "timestep_shift": self.recipe.flow.shift,
            "torch_dtype": out.dtype_name,
        }
        out.json("config.json", config)
        images = {
            "image_processor_type": "SiglipImageProcessor",
            "size": dict.fromkeys(("height", "width"), vit["image_size"]),
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        out.json("preprocessor_config.json", images)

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

    def _write_vae(self, out: ExportFolder) -> None:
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
            vae.register_to_config(_name_or_path="")
            vae.save_pretrained(out.path / "vae")
            out.notes.append("Its VAE is not of FLUX's kind, and lies in vae/ as diffusers' own.")


def _known(values: dict[str, Any], keys: KnownKeys) -> dict[str, Any]:
    """Without the stray keys of a tower's config, for which the export would be refused."""
    return {key: value for key, value in values.items() if keys.knows(key)}


def _write_tokenizer(tokenizer: Tokenizer, out: ExportFolder) -> None:
    out.tokenizer(tokenizer)
    if isinstance(model := tokenizer.backend_tokenizer.model, BPE):  # BAGEL's reads these files
        model.save(str(out.path))
        out.json("added_tokens.json", tokenizer.get_added_vocab())
