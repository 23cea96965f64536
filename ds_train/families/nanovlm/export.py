"""nanoVLM in the published code's layout, and as transformers' Idefics3, which SmolVLM is."""

from functools import cached_property

import torch

from ds_train.checkpoint.pretrained import find_files, read_config
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError
from ds_train.export.exporter import Exporter
from ds_train.export.folder import Folder
from ds_train.export.layout import Fusion, Layout
from ds_train.families.nanovlm import export_configs, published
from ds_train.families.nanovlm.architecture import Architecture
from ds_train.families.nanovlm.recipe import NanoVlmRecipe
from ds_train.nn.decoder import DecoderShape

_KEY = "model.init_from"
_PATCHES = "vision.embeddings.patch_embedding"
_POSITIONS = "vision.embeddings.position_embedding.weight"
_TO_NANOVLM = {
    r"^vision\.embeddings\.patch_embedding": "vision_encoder.patch_embedding.conv",
    r"^vision\.embeddings\.(position_embedding)\.weight": r"vision_encoder.patch_embedding.\1",
    r"^vision\.post_layernorm": "vision_encoder.layer_norm",
    r"^vision\.layers(\.\d+)\.layer_norm": r"vision_encoder.blocks\1.ln",
    r"^vision\.layers": "vision_encoder.blocks",
    r"^projector": "MP.proj",
    r"^language\.embed_tokens": "decoder.token_embedding",
    r"^language\.lm_head": "decoder.head",
    r"^language\.layers": "decoder.blocks",
    r"^language\.norm": "decoder.norm",
    r"\.input_layernorm": ".norm1",
    r"\.post_attention_layernorm": ".norm2",
    r"\.o_proj": ".out_proj",
    r"\.self_attn\.": ".attn.",
}
_TO_IDEFICS3 = {
    r"^vision\.layers": "model.vision_model.encoder.layers",
    r"^vision": "model.vision_model",
    r"^projector": "model.connector.modality_projection.proj",
    r"^language\.lm_head": "lm_head",
    r"^language": "model.text_model",
}


class NanoVlmExporter(Exporter[NanoVlmRecipe]):
    formats = ("upstream", "transformers")
    parts_in_adapters = ("projector",)

    @cached_property
    def architecture(self) -> Architecture:
        if self.files:
            return self.family().architecture
        return published.read_architecture(str(self.base), self.recipe.model.ignore_config_keys)

    @property
    def is_idefics3(self) -> bool:
        """SmolVLM is published in that layout, and nanoVLM's code lacks its prompts."""
        return self.format == "transformers" or self.architecture.format == "smolvlm"

    def check(self) -> None:
        language = self.architecture.language
        is_plain_llama = (
            language.model_type == "llama"
            and not (language.attention_bias or language.mlp_bias)
            and language.rope_parameters["rope_type"] == "default"
            and language.head_dim * language.num_attention_heads == language.hidden_size
        )
        if not (self.is_idefics3 or is_plain_llama):
            raise UserError(
                "nanoVLM's own code has only Llama's plain layers, which this language model's "
                "are not. Use the transformers format."
            )

    def published_weights(self, location: str, ema: bool) -> Weights:
        return published.open_published(location, self.architecture)

    def layout(self) -> Layout:
        if self.is_idefics3:
            return Layout(_TO_IDEFICS3)
        rows = dict.fromkeys(("q_proj", "k_proj", "v_proj"), self.architecture.vision.hidden_size)
        return Layout(_TO_NANOVLM, joined=Fusion("qkv_proj", rows, within="vision_encoder."))

    def write(self, weights: Weights, out: Folder) -> None:
        architecture = self.architecture
        if self.is_idefics3:
            export_configs.write_idefics3(self.family(), out)
            if architecture.format == "nanovlm":  # Idefics3 takes a tile of zeros for padding
                weights = _for_pixels_in((-1, 1), weights, architecture.pixel_range)
            out.sharded("model.safetensors", self.layout().weights(weights))
            return
        if self.is_published and not find_files(_KEY, str(self.base), "tokenizer.json"):
            out.json("config.json", read_config(_KEY, str(self.base)))  # which names its tokenizer
        else:
            export_configs.write_nanovlm(self.family(), out)
        weights = _for_pixels_in((0, 1), weights, architecture.pixel_range)
        weights[_POSITIONS] = weights[_POSITIONS].reshaped(1, *weights[_POSITIONS].shape)
        if architecture.language.tie_word_embeddings:
            weights["language.lm_head.weight"] = weights.pop("language.embed_tokens.weight")
        rates = DecoderShape(architecture.language).frequencies
        weights["decoder.rotary_embd.inv_freq"] = LazyTensor.of(rates.shape, rates.detach)
        out.safetensors("model.safetensors", self.layout().weights(weights))


def _for_pixels_in(
    given: tuple[float, float], weights: Weights, trained: tuple[float, float]
) -> dict[str, LazyTensor]:
    """The patch embedding takes over the step from one range of pixels to the other."""
    if tuple(trained) == given:
        return dict(weights)
    gain = (trained[1] - trained[0]) / (given[1] - given[0])
    kernel, bias = (weights[f"{_PATCHES}.{kind}"].read() for kind in ("weight", "bias"))
    bias += (trained[0] - gain * given[0]) * torch.sum(kernel, (1, 2, 3))
    return {
        **weights,
        f"{_PATCHES}.weight": LazyTensor.of(kernel.shape, lambda: gain * kernel),
        f"{_PATCHES}.bias": LazyTensor.of(bias.shape, bias.detach),
    }
