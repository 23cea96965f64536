"""Counts the full-size recipes."""

import gc
from collections.abc import Iterator, Sequence
from typing import Any

from ds_train.distributed.layout.shapes import RememberedShapes

from .micro_batch import count
from .plan import H100_GIB, Plan
from .stand_ins import StandIns, scratch_folder
from .tally import Tally

# The published runs' GPUs. Lumina and LLaDA2 state none, so they get a host of 8, and two for
# the 16 samples of a step of LLaDA2.0-flash.
GPUS = {
    **{"lumina/lora": 1, "lumina/finetune": 8},
    **{"nanovlm/460m": 8, "nanovlm/230m": 8, "nanovlm/smolvlm": 1, "nanovlm/lora": 1},
    **{"llada2/mini": 8, "llada2/flash": 64, "llada2/lora": 1},
    **{"bagel/lora": 1, "bagel/finetune": 8, "bagel/pretrain": 8},
    **{"llada_o/lora": 1, "llada_o/finetune": 8},
    **{"modus/lora": 1, "modus/stage1": 64, "modus/stage2": 64, "modus/stage3": 64},
}
# These stay fixed, so that figures can be compared when the choice of micro-batch changes.
FIXED_TOKENS = {"lumina/lora": 8704, "bagel/lora": 12_069, "bagel/pretrain": 36_432}


def count_recipes(names: Sequence[str], overrides: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Recipes whose blocks are alike share their compiled graphs."""
    gc.set_threshold(100_000)  # the compiler makes millions of objects
    with scratch_folder() as folder, RememberedShapes():
        stand_ins = StandIns(folder)
        for name in names:
            plan = Plan.of(name, [*stand_ins.overrides(name), *overrides], GPUS[name], H100_GIB)
            batch, tokens = plan.micro_batch("cuda", FIXED_TOKENS.get(name))
            tally = count(plan, batch, "cuda")
            yield name, _figures(tally, tokens, FIXED_TOKENS.get(name, tokens)) | _settings(plan)


def _figures(tally: Tally, counted_tokens: int, tokens: int) -> dict[str, Any]:
    total, scale = tally.total, tokens / counted_tokens

    def gigabytes(num_bytes: int) -> float:
        return round(scale * num_bytes / 1e9, 1)

    by_traffic = sorted(tally.by_name.items(), key=lambda item: -item[1].other_bytes)
    return {
        "kernels": total.kernels,
        "host_waits": total.host_waits,
        "other_traffic_gb": gigabytes(total.other_bytes),
        "matmul_tflop": round(scale * total.large_flops / 1e12, 1),
        "tokens": tokens,
        "counted_tokens": counted_tokens,
        "calls": total.calls,
        "operators": {
            name: {
                "kernels": each.kernels,
                "host_waits": each.host_waits,
                "other_traffic_gb": gigabytes(each.other_bytes),
            }
            for name, each in by_traffic
            if each.kernels or each.host_waits
        },
    }


def _settings(plan: Plan) -> dict[str, Any]:
    need, choice = plan.need, plan.need.choice
    settings = {
        "gpus": need.gpus.count,
        "zero_stage": need.zero.stage_on(need.gpus.count),
        "offloads": bool(need.offloaded),
        "micro_batch_tokens": choice.micro_batch_tokens,
        "recomputed_blocks": plan.recomputed_blocks,
        "compile": choice.compile,
        "fits": need.fits,
    }
    return {"settings": settings, "reasons": plan.reasons}
