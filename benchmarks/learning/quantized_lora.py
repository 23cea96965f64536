"""Trains LoRA on SmolLM2-135M three times: on its own weights, in int8 and in nf4.

It compares the validation losses on GSM8K, which is OpenAI's, and the weights' bytes in the engine
with those that `ds-train check` expects.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch

from benchmarks.commands import DS_TRAIN, read_lines, timed
from benchmarks.learning.gsm8k import parse_arguments
from ds_train.commands.check.command import check
from ds_train.commands.train.preflight import preflight
from ds_train.distributed.engine import build_engine
from ds_train.distributed.launch import local_environments
from ds_train.distributed.layout.hardware import Hardware
from ds_train.distributed.ranks import Ranks

RECIPE = str(Path(__file__).with_suffix(".yaml"))
MARGINS, BYTES_MARGIN = {None: 0.0, "int8": 0.02, "nf4": 0.05}, 0.05


def weight_bytes(overrides: list[str]) -> tuple[int, int]:
    """As `check` states them, and as the engine holds them."""
    with contextlib.redirect_stdout(None):
        report = check(*preflight(RECIPE, overrides), Hardware.described(1, None), 0, 0, None)
    need = report.need
    config = need.zero.for_deepspeed("fp32", 1, 1)
    engine = build_engine(report.data.family, config, need.choice)
    storages = (parameter.untyped_storage() for parameter in engine.module.parameters())
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return next(item.num_bytes for item in need.items if item.name == "weights"), held


def main() -> None:
    work, shared = parse_arguments(__doc__, "runs/benchmark-quantized-lora")
    cases = {
        kind: [*shared, f"lora.quantize={json.dumps(kind)}", f"run.dir={work / (kind or 'plain')}"]
        for kind in MARGINS
    }
    seconds = {kind: timed(*DS_TRAIN, "train", RECIPE, *each) for kind, each in cases.items()}
    os.environ.update(local_environments(1)[0])
    Ranks.from_environment().connect(loader_workers=0)
    plain, is_missed = read_lines(work / "plain/validation.jsonl")[-1]["loss"], False
    for kind, overrides in cases.items():
        last = read_lines(work / (kind or "plain") / "validation.jsonl")[-1]
        change, (expected, held) = last["loss"] / plain - 1, weight_bytes(overrides)
        print(
            f"{kind or 'fp32':<5} loss {last['loss']:.4f} ({change:+.2%}) "
            f"in {seconds[kind]:.0f} s; weights {held:,} bytes, check expects {expected:,}"
        )
        is_missed |= abs(change) > MARGINS[kind] or abs(expected / held - 1) > BYTES_MARGIN
    torch.distributed.destroy_process_group()
    sys.exit(is_missed)


if __name__ == "__main__":
    main()
