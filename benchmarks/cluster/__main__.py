"""Compares `ds-train check` with the real engine's step, for rank 0 of N at full model size.

Tensors are shapes alone, and collectives move nothing. Blocks run eagerly, and nothing may be
offloaded. Each GPU has two samples of LLaDA2, or 16,384 tokens of the other families, in a step.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor

from ds_train.errors import without_traceback

from .compare import simulate

MARGIN = 0.1
ZERO_3 = ["deepspeed=zero3", "parallel.experts=1"]
EXPERTS = ["deepspeed=zero3", "parallel.experts=8"]
CASES = [(name, each) for name in ("llada2/mini", "llada2/flash") for each in (ZERO_3, EXPERTS)]
CASES.append(("bagel/finetune", ZERO_3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", help="by default, LLaDA2's two sizes and BAGEL")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 64, 512])
    arguments = parser.parse_intermixed_args()
    cases = [(arguments.recipe, arguments.overrides)] if arguments.recipe else CASES
    jobs = [(name, gpus, overrides) for name, overrides in cases for gpus in arguments.gpus]
    print(
        "| Recipe | GPUs | Layout | Micro-batches x tokens | Sent, GB | `check` | Peak, GiB "
        f"| `check` | TFLOP | Operators | Host, s |\n{'|---' * 11}|"
    )
    errors = []
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
        for row, error in pool.map(simulate, *zip(*jobs, strict=True)):
            print(row, flush=True)
            errors.append(error)
    print(f"The largest error is {max(errors):.1%} (target {MARGIN:.0%}).")
    sys.exit(max(errors) > MARGIN)


if __name__ == "__main__":
    with without_traceback():
        main()
