"""A resumed run keeps the defaults that it began with. Imports no torch.

A manifest's `defaults` numbers those of the release that began its run. To change the default of a
key, or a value in a bundled recipe, raise `DEFAULTS_VERSION` and list the former value here.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

DEFAULTS_VERSION = 2


def _recomputing(micro_batch_tokens: int) -> str:
    others = "activation_checkpointing: true, compile: false"
    return f"train={{micro_batch_tokens: {micro_batch_tokens}, {others}}}"


# Overrides that apply right after a bundled recipe's own file, or under "" before any file.
_DEFAULTS_1 = {
    "": ["train={fp32_reduce: false, compile: false}"],
    "bagel/finetune": [_recomputing(11_520)],
    "bagel/lora": [_recomputing(12_288)],
    "bagel/pretrain": [_recomputing(36_864)],
    "llada2/mini": [_recomputing(2048), "deepspeed=zero3_offload"],
    "llada_o/finetune": [_recomputing(36_864)],
    "lumina/finetune": [_recomputing(69_632), "train.fp32_reduce=true"],
    "lumina/lora": [
        _recomputing(8704),
        "train.fp32_reduce=false",
        "flow.pooled_weight=1",
        "data.pooled_buckets=false",
    ],
    "modus/stage1": [_recomputing(14_336)],
    "modus/stage3": [_recomputing(16_384)],
    "nanovlm/460m": [
        _recomputing(8192),
        "train={micro_batch_tiles: 96, activation_checkpointing: false}",
    ],
    "nanovlm/smolvlm": [_recomputing(4096)],
}


def former_defaults(run: Path) -> Mapping[str, Sequence[str]]:
    """For `load_recipe`. Empty for a new run, and for one that began with today's."""
    for manifest in sorted(run.glob("checkpoints/step-*/manifest.json"), reverse=True):
        with suppress(OSError, ValueError, AttributeError):  # resuming reports the damage
            version = json.loads(manifest.read_bytes()).get("defaults", 1)
            return _DEFAULTS_1 if version == 1 else {}
    return {}
