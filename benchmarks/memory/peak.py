"""Peak memory per rank while a model of 300M parameters is built, saved, loaded and resumed.

With only the output layer trained, the figure is that of the weights and not of the optimizer.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.commands import DS_TRAIN, read_lines, timed

LARGE = "model={width: 1024, layers: 20, heads: 8, kv_heads: 8, rope_dims: [32, 48, 48]}"
FROZEN = "optimizer={lr: 0, part_lr: {output: 1e-4}}"
# Small enough that gathered blocks and buffers do not hide the partitions.
ZERO = {
    "stage": 3,
    "reduce_bucket_size": 1_000_000,
    "sub_group_size": 20_000_000,
    "stage3_prefetch_bucket_size": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_param_persistence_threshold": 100_000,
}


def peak_gib(run: Path, ranks: int, steps: int, *overrides: str) -> float:
    """Every step is saved, so the last one's figure covers the checkpoint before it."""
    timed(
        *(*DS_TRAIN, "train", "lumina/tiny", "--nproc", ranks, f"run.dir={run}"),
        *(f"deepspeed={run.parent / 'zero.json'}", f"train={{steps: {steps}, batch_size: 4}}"),
        *("checkpoint={every: 1, keep: 1}", "sample.prompts=[]", "data.workers=0", *overrides),
        quiet=True,
    )
    return read_lines(run / "metrics.jsonl")[-1]["peak_memory_gib"]


def main() -> None:
    # Otherwise glibc keeps the freed, gathered blocks, and the figure is not that of live tensors.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            work, first = Path(folder), Path(folder, "first")
            (work / "zero.json").write_text(json.dumps({"zero_optimization": ZERO}))
            tiny = peak_gib(work / "tiny", ranks, 2)
            peaks = {"built": peak_gib(first, ranks, 2, LARGE, FROZEN)}
            loading = f"model.init_from={first}"
            peaks["loaded"] = peak_gib(work / "second", ranks, 2, LARGE, FROZEN, loading)
            shutil.rmtree(work / "second")
            peaks["resumed"] = peak_gib(first, ranks, 4, LARGE, FROZEN)
            size = sum(file.stat().st_size for file in first.glob("*/step-*/weights-*"))
            peaks["resumed and all trained"] = peak_gib(first, ranks, 6, LARGE)
            print(f"{ranks} rank(s), {size / 4e6:.0f}M parameters, {size / 2**30:.2f} GiB in fp32")
            for name, peak in peaks.items():
                print(f"  {name}: {peak - tiny:.2f} GiB above lumina/tiny", flush=True)


if __name__ == "__main__":
    main()
