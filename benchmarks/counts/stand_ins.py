"""Configs and samples with the sizes of the full-size recipes' own, so nothing is downloaded."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import Gemma2Config, PreTrainedTokenizerFast

from ds_train.families import load_recipe
from ds_train.families.nanovlm.architecture import GRID_TOKENS
from ds_train.nn.encoders.flux_autoencoder import flux_config_folder

# Where a recipe trains for one epoch, the rows decide whether compiling repays. These are GSM8K's.
_ROWS = {"answer": 7473, "text": 7473}
_FEW_ROWS = 64
_QWEN_TOKENS = 151_665  # MODUS's codes follow them, and its loss on text spans them
_SIGLIP_BASE = {"patch_size": 16, "image_size": 512, "hidden_size": 768, "num_hidden_layers": 12}
_SIGLIP_BASE |= {"num_attention_heads": 12, "intermediate_size": 3072}
_SMOLLM2 = {"model_type": "llama", "max_position_embeddings": 8192, "vocab_size": 49_152}
_SMOLLM2_135M = _SMOLLM2 | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_SMOLLM2_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3}
_SMOLLM2_360M = _SMOLLM2 | {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32}
_SMOLLM2_360M |= {"num_attention_heads": 15, "num_key_value_heads": 5}
_SMOLVLM_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_RECORDS = {
    "draw": {"image": "a.png", "caption": "x" * 300},
    "edit": {"src_img": "a.png", "edited_img": "a.png", "instruction": "x" * 100},
    "long edit": {"src_img": "a.png", "edited_img": "a.png", "instruction": "x" * 2500},
    "answer": {"image": "a.png", "question": "?", "answer": "x" * 200},
    "text": {"question": "x" * 60, "answer": "x" * 100},
    "long text": {"question": "x" * 500, "answer": "x" * 1480},
    "drawn pair": {"chosen": "a.png", "rejected": "b.png", "caption": "x" * 300},
    "answer pair": {"image": "a.png", "question": "?", "chosen": "x" * 200, "rejected": "y" * 200},
    "text pair": {"question": "x" * 500, "chosen": "x" * 1480, "rejected": "y" * 1480},
}
_PAIRS = {"nanovlm": "answer pair", "llada2": "text pair"}


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """It is also the cache, as the indexes of its files are of no use afterwards."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, DS_TRAIN_CACHE=folder):
        yield Path(folder)


class StandIns:
    """Images are 1024 px square, and a token of text is a byte."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        Image.new("RGB", (1024, 1024)).save(folder / "a.png")
        Image.new("RGB", (1024, 1024), "white").save(folder / "b.png")
        self._write_encoders()
        self._write_nanovlms()
        _save_tokenizer(folder / "qwen", size=_QWEN_TOKENS)

    def overrides(self, name: str) -> list[str]:
        family, variant = name.split("/")
        values: dict[str, Any] = {"run.dir": self._folder / "run", "validation.sources": []}
        if family == "lumina":
            values |= {"data.sources": [self._source("draw")], "model.init_from": None}
            values |= {"encoders.text.path": self._folder / "gemma"}
            values |= {"encoders.vae.path": flux_config_folder()}
        elif family == "nanovlm":
            values |= {"data.sources": [self._source("answer")]} | self._nanovlm(variant)
        elif family == "llada2":
            values |= {"data.sources": [self._source("text")], "model.init_from": None}
        else:  # the towers' default sizes are the published ones
            values |= dict.fromkeys(["model.init_from", "model.language.path", "model.vision.path"])
            values |= {"encoders.vae.path": flux_config_folder()}
            values |= {"data.sources": self._unified_sources(name)}
        if variant == "dpo":
            values["data.sources"] = [self._source(_PAIRS.get(family, "drawn pair"))]
        elif variant == "lora21":  # which pads to no fixed length
            values["data.sources"] = [self._source("long text")]
        if family == "modus":
            values["model.tokenizer"] = self._folder / "qwen"
        return [f"{key}={json.dumps(value, default=str)}" for key, value in values.items()]

    def _nanovlm(self, variant: str) -> dict[str, Path]:
        if variant in ("smolvlm", "lora", "dpo"):
            return {"model.init_from": self._folder / "smolvlm"}
        return {
            "model.vision.path": self._folder / "siglip",
            "model.language.path": self._folder / variant,
        }

    def _unified_sources(self, name: str) -> list[dict[str, Any]]:
        """The recipe's own mix of tasks, where it has one."""
        is_modus = name.startswith("modus/")
        if name.endswith(("lora", "dpo")):
            return [self._modalities("depth") if is_modus else self._source("long edit")]
        sources = []
        for source in load_recipe(name, []).data.sources:
            if target := getattr(source, "target", None):
                own = self._modalities(target)
            else:
                task = "answer" if source.task == "auto" else source.task
                own = self._source(task) | {"task": task}
            sources.append(own | {"weight": source.weight, "mandatory": source.mandatory})
        return sources

    def _source(self, name: str, record: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if not (path := self._folder / f"{name}.jsonl").exists():
            path.write_text(
                f"{json.dumps(record or _RECORDS[name])}\n" * _ROWS.get(name, _FEW_ROWS)
            )
        return {"path": path}

    def _modalities(self, target: str) -> dict[str, Any]:
        if target == "depth":
            return self._source("depth", {"rgb": "a.png", "depth": "a.png"}) | {"target": target}
        box, square = [100, 100, 500, 500], [[100, 100, 500, 100, 500, 500, 100, 500]]
        instance = {"category": "cat", "bbox": box, "segmentation": square}
        record: dict[str, Any] = {
            "caption": "x" * 100,
            "grounding": [{"phrase": "a cat", "bbox": box}],
            "det_seg": {"size": [1024, 1024], "instances": [instance]},
            "coco_det": {"image_size": [1024, 1024], "detections": [{"bbox": box, "label": 1}] * 8},
        }
        for name, modality in load_recipe("modus/stage1", []).model.modalities.items():
            if modality.layout == "picture":
                record[modality.column or name] = "a.png"
            elif modality.layout == "codes":
                record[modality.column or name] = [0] * modality.length
        return self._source("modalities", record) | {"target": target}

    def _write_encoders(self) -> None:
        """Gemma-2-2B's sizes are transformers' defaults."""
        Gemma2Config().save_pretrained(self._folder / "gemma")
        _save_tokenizer(self._folder / "gemma")

    def _write_nanovlms(self) -> None:
        self._write("siglip/config.json", _SIGLIP_BASE | {"model_type": "siglip_vision_model"})
        for variant, language in (("230m", _SMOLLM2_135M), ("460m", _SMOLLM2_360M)):
            self._write(f"{variant}/config.json", language | {"tie_word_embeddings": True})
            _save_tokenizer(self._folder / variant, size=language["vocab_size"])
        smolvlm = {"model_type": "idefics3", "scale_factor": 4, "tie_word_embeddings": False}
        text = _SMOLLM2_135M | {"vocab_size": 49_280}
        towers = {"vision_config": _SIGLIP_BASE, "text_config": text}
        self._write("smolvlm/config.json", smolvlm | towers)
        images = {"image_mean": [0.5], "image_std": [0.5], "size": {"longest_edge": 2048}}
        self._write("smolvlm/preprocessor_config.json", images)
        _save_tokenizer(
            self._folder / "smolvlm",
            extra_special_tokens=[
                "<image>",
                "<fake_token_around_image>",
                "<global-img>",
                *GRID_TOKENS,
            ],
            chat_template=_SMOLVLM_TEMPLATE,
        )

    def _write(self, name: str, values: Mapping[str, Any]) -> None:
        (path := self._folder / name).parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(values))


def _save_tokenizer(folder: Path, size: int = 0, **settings: Any) -> None:
    """Of bytes, and then of tokens that never occur, up to `size`."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"unused{number}" for number in range(len(tokens) + 1, size)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", **settings
    ).save_pretrained(folder)
