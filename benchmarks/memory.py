"""Peak memory per rank while a 0.5B-parameter model is built, saved and loaded under ZeRO-3.

Only the output layer trains, so the figure is that of the weights and not of the optimizer.
"""

import json
import os
import tempfile
from pathlib import Path

from commands import DS_TRAIN, read_lines, timed

LARGE = "model={width: 1024, layers: 32, heads: 8, kv_heads: 8, rope_dims: [32, 48, 48]}"
# Small enough that gathered blocks and buffers do not hide the partitions.
ZERO = {
    "stage": 3,
    "reduce_bucket_size": 1_000_000,
    "stage3_prefetch_bucket_size": 0,
    "stage3_max_reuse_distance": 0,
}


def peak_gib(work: Path, name: str, ranks: int, *overrides: str) -> float:
    timed(
        *(*DS_TRAIN, "train", "lumina/tiny", "--nproc", ranks, f"run.dir={work / name}"),
        *(f"deepspeed={work / 'zero.json'}", "optimizer={lr: 0, part_lr: {output: 1e-4}}"),
        *("train={steps: 2, batch_size: 4}", "checkpoint.every=1", "sample.prompts=[]"),
        *("data.workers=0", *overrides),
        quiet=True,
    )
    return read_lines(work / name / "metrics.jsonl")[-1]["peak_memory_gib"]


def main() -> None:
    # Otherwise glibc keeps the freed, gathered blocks, and the figure is not that of live tensors.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            (work / "zero.json").write_text(json.dumps({"zero_optimization": ZERO}))
            tiny = peak_gib(work, "tiny", ranks)
            built = peak_gib(work, "built", ranks, LARGE)
            loaded = peak_gib(work, "loaded", ranks, LARGE, f"model.init_from={work / 'built'}")
            weights = sum(file.stat().st_size for file in work.glob("built/*/*1/weights-*")) / 2**30
            print(
                f"{ranks} rank(s), {weights:.2f} GiB of weights. GiB per rank above lumina/tiny's: "
                f"built {built - tiny:.2f}, loaded {loaded - tiny:.2f}"
            )


if __name__ == "__main__":
    main()
