"""nanoVLM in the published code's layout, and as transformers' Idefics3, which SmolVLM is."""

from dataclasses import asdict
from functools import cached_property

import torch

from ds_train.checkpoint.export.exporter import Exporter
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.key_map import Fusion, KeyMap
from ds_train.checkpoint.pretrained import find_files, read_config
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError
from ds_train.families.backbones import values_of
from ds_train.families.nanovlm import convert
from ds_train.families.nanovlm.architecture import (
    GLOBAL_VIEW,
    GRID_TOKENS,
    PLACEHOLDER,
    Architecture,
)
from ds_train.families.nanovlm.convert import (
    JOINING_PARTS,
    LANGUAGE_KEYS,
    PROCESSOR_FILE,
    VISION_KEYS,
)
from ds_train.families.nanovlm.data import BatchMaker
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
        if self.files or not self.base:
            return self.family().architecture
        return convert.read_architecture(str(self.base), self.recipe.model.ignore_config_keys)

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
        return convert.open_published(location, self.architecture)

    def key_map(self) -> KeyMap:
        if self.is_idefics3:
            return KeyMap(_TO_IDEFICS3)
        rows = dict.fromkeys(("q_proj", "k_proj", "v_proj"), self.architecture.vision.hidden_size)
        return KeyMap(_TO_NANOVLM, joined=Fusion("qkv_proj", rows, within="vision_encoder."))

    def write(self, weights: Weights, out: ExportFolder) -> None:
        architecture = self.architecture
        if self.is_idefics3:
            _write_idefics3(self.family().batches, out)
            if architecture.format == "nanovlm":  # Idefics3 takes a tile of zeros for padding
                weights = _for_pixels_in((-1, 1), weights, architecture.pixel_range)
            out.sharded("model.safetensors", self.key_map().weights(weights))
            return
        if self.is_published and not find_files(_KEY, str(self.base), "tokenizer.json"):
            out.json("config.json", read_config(_KEY, str(self.base)))  # which names its tokenizer
        else:
            _write_nanovlm(self.family().batches, out)
        weights = _for_pixels_in((0, 1), weights, architecture.pixel_range)
        weights[_POSITIONS] = weights[_POSITIONS].reshaped(1, *weights[_POSITIONS].shape)
        if architecture.language.tie_word_embeddings:
            weights["language.lm_head.weight"] = weights.pop("language.embed_tokens.weight")
        rates = DecoderShape(architecture.language).frequencies
        weights["decoder.rotary_embd.inv_freq"] = LazyTensor.of(rates.shape, rates.detach)
        out.safetensors("model.safetensors", self.key_map().weights(weights))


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


def _write_nanovlm(batches: BatchMaker, out: ExportFolder) -> None:
    architecture, tokenizer, tiling = batches.architecture, batches.chat.tokenizer, batches.tiling
    vision, language = architecture.vision, architecture.language
    names = {"image_token": PLACEHOLDER, "global_image_token": GLOBAL_VIEW}
    names |= {f"r{n // 8 + 1}c{n % 8 + 1}": token for n, token in enumerate(GRID_TOKENS)}
    extra = {name: token for name, token in names.items() if token in tokenizer.get_added_vocab()}
    config = {theirs: getattr(vision, ours) for ours, theirs in VISION_KEYS.items()}
    config |= {theirs: getattr(language, ours) for ours, theirs in LANGUAGE_KEYS.items()}
    config |= {
        "vit_cls_flag": False,
        "lm_attn_scaling": 1.0,
        "lm_re_base": language.rope_parameters["rope_theta"],
        "lm_base_vocab_size": language.vocab_size - len(extra),
        "lm_max_length": batches.recipe.chat.max_tokens,
        "lm_use_tokens": False,
        "lm_tokenizer": out.location,
        "lm_chat_template": tokenizer.chat_template,
        "extra_token_amount": len(extra),
        "vlm_extra_tokens": extra,
        "vlm_load_backbone_weights": False,
        "mp_pixel_shuffle_factor": architecture.pixel_shuffle,
        "mp_image_token_length": architecture.tile_tokens,
        "max_img_size": tiling.max_side,
        "resize_to_max_side_len": tiling.enlarge,
    }
    out.json("config.json", config)
    # nanoVLM's code ends an answer at this token alone, and a base model's is not its template's.
    tokenizer.eos_token_id = batches.closing_id
    out.tokenizer(tokenizer)
    out.notes.append("config.json names this export as lm_tokenizer. Change that if you move it.")


def _write_idefics3(batches: BatchMaker, out: ExportFolder) -> None:
    architecture, tokenizer = batches.architecture, batches.chat.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    padding = {"pad_token_id": tokenizer.pad_token_id}
    config = {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        "dtype": out.dtype_name,
        "vision_config": values_of(architecture.vision) | {"model_type": "idefics3_vision"},
        "text_config": values_of(architecture.language),
        "scale_factor": architecture.pixel_shuffle,
        "image_token_id": batches.placeholder_id,
        "tie_word_embeddings": architecture.language.tie_word_embeddings,
    }
    out.json("config.json", config | padding)
    # Rows past the tokenizer's last are padding, and never to be chosen.
    unused = list(range(len(tokenizer), architecture.language.vocab_size))
    generation = {"eos_token_id": sorted(batches.end_ids), "suppress_tokens": unused or None}
    out.json("generation_config.json", generation | padding)
    if architecture.format == "smolvlm":
        _write_stock_processor(batches, out)
    else:
        _write_own_processor(batches, out)
    out.tokenizer(tokenizer)


def _write_stock_processor(batches: BatchMaker, out: ExportFolder) -> None:
    (low, high), tiling = batches.architecture.pixel_range, batches.tiling
    processor = {"processor_class": "Idefics3Processor"}
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": [-low / (high - low)] * 3,
        "image_std": [1 / (high - low)] * 3,
        "size": {"longest_edge": tiling.max_side},
        "max_image_size": {"longest_edge": tiling.tile_size},
    }
    out.json("preprocessor_config.json", processor | images)
    out.json("processor_config.json", processor | {"image_seq_len": batches.tile_tokens})
    if not tiling.enlarge and tiling.max_side > tiling.tile_size:
        out.notes.append("Its processor enlarges small images, which images.enlarge did not.")


def _write_own_processor(batches: BatchMaker, out: ExportFolder) -> None:
    tokenizer, name = batches.chat.tokenizer, "NanoVlmProcessor"
    tokenizer.chat_template = JOINING_PARTS + tokenizer.chat_template
    config = asdict(batches.tiling) | {"tile_tokens": batches.tile_tokens}
    config |= {
        "processor_class": name,
        "auto_map": {"AutoProcessor": f"{PROCESSOR_FILE.stem}.{name}"},
    }
    out.json("processor_config.json", config)
    out.copy([PROCESSOR_FILE])
    out.notes.append(
        "No stock processor tiles as nanoVLM does, so it brings its own: "
        "give AutoProcessor trust_remote_code=True."
    )
