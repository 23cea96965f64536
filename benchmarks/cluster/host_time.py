"""The host's time for a micro-batch under ZeRO-3, as the number of ranks grows.

The model has LLaDA2-mini's 20 layers, but is so narrow that its arithmetic takes almost no time.
Its tensors are real, and its collectives move nothing.
"""

import argparse
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import torch

from benchmarks.counts.stand_ins import scratch_folder
from ds_train.commands.check.data import Data
from ds_train.commands.train.preflight import preflight
from ds_train.distributed import internals
from ds_train.distributed.choice import ALL_BLOCKS, Choice, Recompute
from ds_train.families import load_family

from . import fake, step

MOST_GROWTH, MICRO_BATCHES, STEPS = 2, 4, 4
NARROW = ["model.layers=20", "train={steps: 1, batch_size: 1}"]
# Every weight is gathered for each pass, as those of a large model are.
PARTITIONED = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
PARTITIONED |= {"stage3_prefetch_bucket_size": 20_000, "reduce_bucket_size": 60_000}
SEQUENTIAL = {"stage3_allgather_sequential": True}
VARIANTS = {  # whether DeepSpeed's own coalescing stays, and further settings
    "DeepSpeed as it is": (True, {}),
    "with `stage3_allgather_sequential`": (True, SEQUENTIAL),
    "and `reduce_scatter: false`": (True, SEQUENTIAL | {"reduce_scatter": False}),
    "ds_train": (False, {}),
}


def seconds(gpus: int, variant: str) -> float:
    """The least of a few steps, with its share of the update. It needs a process of its own."""
    is_stock, settings = VARIANTS[variant]
    torch.set_num_threads(1)
    with scratch_folder() as folder:
        (path := folder / "zero.json").write_text(
            json.dumps({"zero_optimization": PARTITIONED | settings})
        )
        recipe, zero = preflight("llada2/tiny", [*NARROW, f"deepspeed={path}"])
        family = load_family(recipe)
        (visit,) = Data(family).plans[0].visits
        batches = [family.collate([family.encode(visit.read())])] * MICRO_BATCHES
    ranks = fake.join(gpus, min(gpus, 8), torch.device("cpu"))
    config = zero.for_deepspeed("fp32", gpus, ranks.per_host)
    with patch.object(internals, "coalesce_without_slicing") if is_stock else nullcontext():
        run = step.stepper(family, config, Choice(1, Recompute(ALL_BLOCKS)), ranks, batches)
    times = []
    for _ in range(1 + STEPS):
        started = time.process_time()
        run()
        times.append(time.process_time() - started)
    return min(times[1:]) / MICRO_BATCHES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 64, 512])
    counts = parser.parse_args().gpus
    print(f"| Seconds on | {' | '.join(f'{n} ranks' for n in counts)} |")
    print(f"{'|---' * (1 + len(counts))}|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for variant in VARIANTS:
            times = list(pool.map(seconds, counts, [variant] * len(counts)))
            print(f"| {variant} | {' | '.join(f'{each:.2f}' for each in times)} |", flush=True)
    print(f"Ours grows {times[-1] / times[0]:.2f} times (target at most {MOST_GROWTH}).")
    sys.exit(times[-1] > MOST_GROWTH * times[0])


if __name__ == "__main__":
    main()
