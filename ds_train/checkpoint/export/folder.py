"""The folder that an export fills. Tensors pass through memory one at a time."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from ds_train.checkpoint.pretrained import read_json
from ds_train.checkpoint.tensor_file import Entry, safetensors_bytes
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError
from ds_train.recipe.option_schema import ExportType

MAX_SHARD_BYTES = 5_000_000_000
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Frequencies, a router's bias and DoRA's lengths, whose fine differences 16 bits would lose.
_ALWAYS_FP32: tuple[str, ...] = ("inv_freq", "expert_bias", "e_score_correction_bias")
_ALWAYS_FP32 += ("lora_magnitude_vector", "dora_scale")
_ELEMENTS_AT_ONCE = 2**24
TOKENIZER_CLASS = "PreTrainedTokenizerFast"
_NOT_PORTABLE = ("auto_map", "backend", "is_local", "local_files_only")


@dataclass(frozen=True)
class ExportFolder:
    path: Path
    """A scratch folder, until the export is complete."""
    location: str
    """Where others will load it from."""
    precision: ExportType
    notes: list[str] = field(default_factory=list)
    """What its user should know, such as what it lacks."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """For the header of each safetensors file."""
    is_one_file: bool = False
    """Whether only its one safetensors file will be kept."""

    def with_metadata(self, more: Mapping[str, str]) -> "ExportFolder":
        return replace(self, metadata={**self.metadata, **more})

    @property
    def dtype(self) -> torch.dtype:
        return _TYPES[self.precision]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def json(self, name: str, values: Mapping[str, Any]) -> None:
        self._file(name).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")

    def copy(self, files: Iterable[Path], as_name: str | None = None) -> None:
        for file in files:
            shutil.copyfile(file, self._file(as_name or file.name))

    def tokenizer(self, tokenizer: Any, subfolder: str = "") -> None:
        """So that transformers 4, which the published code pins, reads it as 5 does."""
        tokenizer.save_pretrained(self.path / subfolder)
        name = str(Path(subfolder, "tokenizer_config.json"))
        config = {k: v for k, v in read_json(self.path / name).items() if k not in _NOT_PORTABLE}
        if isinstance(config.get("extra_special_tokens"), list):  # in 4, that key holds names
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        # Only this class takes tokenizer.json as it is. The others rebuild parts of it.
        config["tokenizer_class"] = TOKENIZER_CLASS
        config["model_input_names"] = ["input_ids", "attention_mask"]
        config["added_tokens_decoder"] = {
            number: token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()
        }
        # Or the Qwen2Tokenizer of BAGEL's code would add tokens for them.
        self.json(name, {"unk_token": None, "pad_token": None} | config)

    def sharded(self, name: str, weights: Weights, always: bool = False) -> None:
        """One safetensors file, or several and their index, as Hugging Face's libraries save."""
        sizes = {key: self._num_bytes(key, weights) for key in weights}
        pattern = name.replace(".safetensors", "{suffix}.safetensors")
        shards = split_state_dict_into_shards_factory(
            sizes, get_storage_size=int, filename_pattern=pattern, max_shard_size=MAX_SHARD_BYTES
        ).filename_to_tensors
        if len(shards) == 1:
            if not always:
                self.safetensors(name, weights)
                return
            shards = {pattern.format(suffix="-00001-of-00001"): list(weights)}
        for file, keys in shards.items():
            self.safetensors(file, {key: weights[key] for key in keys})
        places = {key: Path(file).name for file, keys in shards.items() for key in keys}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        self.json(f"{name}.index.json", index)

    def safetensors(self, name: str, weights: Weights) -> None:
        entries = {
            key: Entry(self._dtype_of(key), tensor.shape, self._values(key, tensor))
            for key, tensor in weights.items()
        }
        with self._file(name).open("wb") as file:
            file.writelines(safetensors_bytes(entries, {"format": "pt", **self.metadata}))

    def _values(self, key: str, tensor: LazyTensor) -> Iterator[torch.Tensor]:
        for chunk in tensor.chunks:
            for values in chunk.load().reshape(-1).split(_ELEMENTS_AT_ONCE):
                if self._dtype_of(key) == torch.float16 and values.half().isinf().any():
                    raise UserError(f"{key} has values too large for fp16. Export in bf16 or fp32.")
                yield values

    def _dtype_of(self, key: str) -> torch.dtype:
        return torch.float32 if key.endswith(_ALWAYS_FP32) else self.dtype

    def _num_bytes(self, key: str, weights: Weights) -> int:
        return math.prod(weights[key].shape) * self._dtype_of(key).itemsize

    def _file(self, name: str) -> Path:
        (file := self.path / name).parent.mkdir(exist_ok=True)
        return file
