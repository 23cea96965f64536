"""Lumina in the published code's layout, as a diffusers pipeline, and for ComfyUI."""

import json
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from safetensors import safe_open

from ds_train.checkpoint.adapters.files import (
    CONFIG_KEY,
    DIFFUSERS_FILE,
    DIFFUSERS_PREFIX,
    GAINS_KEY,
)
from ds_train.checkpoint.adapters.writing import LayoutAdapters
from ds_train.checkpoint.description import Description
from ds_train.checkpoint.export.exporter import Exporter
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.key_map import Fusion, KeyMap
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError
from ds_train.families.lumina.architecture import AUTO, PUBLISHED_KEYS, SIZES
from ds_train.families.lumina.convert import EMA, RAW, check_config, open_published
from ds_train.families.lumina.export_encoders import write_local_encoders, write_pipeline
from ds_train.families.lumina.recipe import LuminaRecipe
from ds_train.recipe.option_schema import COMFYUI

_QK_NORM_EPS = 1e-5  # neither layout has a key for it
_TO_DIFFUSERS = {
    r"^t_embedder\.mlp\.0": "time_caption_embed.timestep_embedder.linear_1",
    r"^t_embedder\.mlp\.2": "time_caption_embed.timestep_embedder.linear_2",
    r"^cap_embedder": "time_caption_embed.caption_embedder",
    r"^final_layer\.adaLN_modulation\.1": "norm_out.linear_1",
    r"^final_layer\.linear": "norm_out.linear_2",
    r"^(context_refiner\.\d+)\.attention_norm1": r"\1.norm1",
    r"\.attention_norm1": ".norm1.norm",
    r"\.attention_norm2": ".norm2",
    r"\.adaLN_modulation\.1": ".norm1.linear",
    r"\.attention\.out": ".attn.to_out.0",
    r"\.attention\.([qk])_norm": r".attn.norm_\1",
    r"\.attention\.": ".attn.",
    r"\.feed_forward\.w": ".feed_forward.linear_",
}


class LuminaExporter(Exporter[LuminaRecipe]):
    formats = ("upstream", "diffusers", "comfyui")
    publishes_ema = True

    def check(self) -> None:
        shape = self.recipe.model.architecture()
        if shape.qk_norm and shape.qk_norm_eps != _QK_NORM_EPS:
            raise UserError(f"model.qk_norm_eps: other tools always use {_QK_NORM_EPS}.")
        if self.format == "diffusers" and not shape.qk_norm:
            raise UserError("model.qk_norm is off, which diffusers lacks. Use the upstream format.")

    def published_weights(self, location: str, ema: bool) -> Weights:
        check_config(self.recipe.model, location)
        return open_published(location, ema)

    def key_map(self) -> KeyMap:
        if self.format != "diffusers":
            return KeyMap()
        shape = self.recipe.model.architecture()
        rows = shape.kv_heads * shape.head_dim
        return KeyMap(
            _TO_DIFFUSERS, Fusion("qkv", {"to_q": shape.width, "to_k": rows, "to_v": rows})
        )

    def write(self, weights: Weights, out: ExportFolder) -> None:
        if self.format == COMFYUI:
            out = self._for_comfyui(out, "lumina-2")
            out.safetensors("lumina_2.safetensors", self._with_unused(weights))
            return
        config = self._config(weights)
        if self.format == "upstream":
            self._write_upstream(weights, config, out)
            write_local_encoders(self.recipe, config["cap_feat_dim"], out)
            return
        config["sample_size"] = max(self.recipe.sample_size()) // 8
        out.json("transformer/config.json", {"_class_name": "Lumina2Transformer2DModel"} | config)
        out.sharded(
            "transformer/diffusion_pytorch_model.safetensors", self.key_map().weights(weights)
        )
        write_pipeline(self.recipe, config["cap_feat_dim"], self.is_published, out)

    def description(self, out: ExportFolder) -> Description | None:
        if description := super().description(out):
            for name, subfolder in (("text", "text_encoder"), ("vae", "vae")):
                if (out.path / subfolder).is_dir():
                    description.recipe["encoders"][name] |= {"path": AUTO}
            if (out.path / "vae").is_dir():
                del description.recipe["encoders"]["vae"]["subfolder"]
        return description

    def write_adapters(self, adapters: LayoutAdapters, base: str, out: ExportFolder) -> None:
        if self.format == "upstream":
            super().write_adapters(adapters, base, out)
        elif self.format == COMFYUI:
            gains = {GAINS_KEY: "the frozen rows' lengths"} if adapters.is_dora else {}
            out = self._for_comfyui(out, "lumina-2/lora").with_metadata(gains)
            out.safetensors("lora.safetensors", adapters.for_comfyui())
        else:
            if (config := adapters.peft_config(base))["rank_pattern"]:  # or all get one alpha
                stated = {DIFFUSERS_PREFIX + key: value for key, value in config.items()}
                out = out.with_metadata({CONFIG_KEY: json.dumps(stated)})
            out.safetensors(DIFFUSERS_FILE, adapters.for_peft(DIFFUSERS_PREFIX))

    def _for_comfyui(self, out: ExportFolder, architecture: str) -> ExportFolder:
        shape = self.recipe.model.architecture()
        if replace(shape, layers=SIZES["2B"].layers) != SIZES["2B"]:
            out.notes.append("ComfyUI assumes the released model's sizes, which these are not.")
        described = {
            "sai_model_spec": "1.0.1",
            "architecture": architecture,
            "implementation": "https://github.com/Alpha-VLLM/Lumina-Image-2.0",
            "resolution": "x".join(map(str, self.recipe.sample_size())),
        }
        return out.with_metadata({f"modelspec.{key}": text for key, text in described.items()})

    def _with_unused(self, weights: Weights) -> Weights:
        """The published model has a norm that it never applies."""
        width = self.recipe.model.architecture().width
        return {**weights, "norm_final.weight": LazyTensor.of([width], lambda: torch.ones(width))}

    def _config(self, weights: Weights) -> dict[str, Any]:
        recipe, shape = self.recipe, self.recipe.model.architecture()
        if (width := len(weights["x_embedder.bias"].read())) != shape.width:
            raise UserError(
                f"the weights are {width} wide, not {shape.width}. Set model.size to theirs."
            )
        keys = PUBLISHED_KEYS[self.format]
        sizes = {theirs: getattr(shape, ours) for ours, theirs in keys.items()}
        buckets = [size for each in recipe.data.resolutions for size in recipe.buckets(each)]
        side = max(512, max(map(max, buckets)) // recipe.patch_pixels)
        return sizes | {
            "in_channels": weights["x_embedder.weight"].shape[1] // shape.patch_size**2,
            "cap_feat_dim": weights["cap_embedder.0.weight"].shape[0],
            "axes_lens": [max(300, recipe.encoders.text.max_tokens + 1), side, side],
        }

    def _write_upstream(self, weights: Weights, config: dict[str, Any], out: ExportFolder) -> None:
        shape = self.recipe.model.architecture()
        out.safetensors(f"{RAW}.safetensors", self._with_unused(weights))
        with safe_open(out.path / f"{RAW}.safetensors", framework="pt") as file:
            mapped = {name: file.get_tensor(name) for name in file.offset_keys()}
            torch.save(mapped, out.path / f"{RAW}.pth")
        # demo.py reads this one under --ema.
        out.safetensors(f"{EMA}.safetensors", self._with_unused(self.ema or weights))
        out.json("model_args.json", config)

        plain = replace(shape, qk_norm=True)
        size = next((n for n, each in SIZES.items() if each == plain and n != "tiny"), "custom")
        model = f"NextDiT_{size}_GQA_patch2_Adaln_Refiner"
        # Its scripts want attributes, and since torch 2.6 their torch.load refuses a Namespace.
        arguments: OrderedDict[str, Any] = OrderedDict()
        vars(arguments).update(model=model, qk_norm=shape.qk_norm, model_parallel_size=1)
        torch.save(arguments, out.path / "model_args.pth")
        if size == "custom":
            out.notes.append(
                f"It is none of upstream's presets. Add {model} to them, with the sizes in "
                "model_args.json."
            )
