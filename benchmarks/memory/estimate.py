"""What `ds-train check` expects of weights, gradients, optimizer state and EMA, and what they take.

The measure knows nothing of where DeepSpeed keeps them: it adds up every tensor that is alive on a
rank once a step's last backward pass has ended, and was not before the engine was built.
"""

import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch

from ds_train.commands.check.data import Data
from ds_train.commands.train.preflight import preflight
from ds_train.distributed.choice import Choice
from ds_train.distributed.devices import DTYPES
from ds_train.distributed.engine import build_engine
from ds_train.distributed.launch import local_environments
from ds_train.distributed.layout.meta_model import MetaModel
from ds_train.distributed.layout.state import ZeroState
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.state import ShardedState
from ds_train.families import load_family
from ds_train.recipe.names import ZERO_CONFIGS

MODEL = "model={width: 192, layers: 4, heads: 4, kv_heads: 2, rope_dims: [16, 16, 16]}"
CONFIGS = ("zero1", "zero2", "zero3", "zero3_offload")
PRECISIONS = {
    "fp32": ["train.precision=fp32"],
    "bf16": ["train.precision=bf16"],
    "bf16 gradients": ["train={precision: bf16, fp32_reduce: false}"],
}
TRAINED = {"all": [], "LoRA": ["lora={rank: 16, allow_random_base: true}"]}
# The estimate lists these buffers apart, and they would dwarf a small model.
NO_BUFFERS = {"reduce_bucket_size": 1000}
NOTHING_GATHERED = {
    "stage3_prefetch_bucket_size": 0,
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
}


def live_storages() -> dict[int, torch.UntypedStorage]:
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    storages = (each.untyped_storage() for each in tensors if not each.is_meta)
    return {storage.data_ptr(): storage for storage in storages}


def compare(ranks: Ranks, name: str, *overrides: str) -> tuple[int, int]:
    """The estimated bytes, and the most that a rank was measured to hold. Collective."""
    values = json.loads(ZERO_CONFIGS.find(name).read_text())
    settings = values["zero_optimization"]
    settings |= NO_BUFFERS | (NOTHING_GATHERED if settings["stage"] == 3 else {})
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "zero.json")).write_text(json.dumps(values))
        own = [f"deepspeed={path}", "train={steps: 1, batch_size: 2}"]
        recipe, zero = preflight("lumina/tiny", [MODEL, *own, *overrides])
    family, precision = load_family(recipe), zero.precision("fp32")
    config = zero.for_deepspeed(precision, ranks.count, min(ranks.count, 2))
    weights = MetaModel.of(family, family.recipe.lora, DTYPES[precision]).weights
    estimate = sum(item.num_bytes for item in ZeroState(weights, config, ranks.count).held(True))
    (plan,) = Data(family).plans
    inputs = [family.prepare(family.collate([family.encode(v.read())])) for v in plan.visits]

    before = live_storages()  # kept alive, so that no new tensor takes one of their addresses
    with contextlib.redirect_stdout(None):  # one of DeepSpeed's optimizers prints as it starts
        engine = build_engine(family, config, Choice(1))
    state = ShardedState(engine, ranks, recipe.ema.decay)
    for step in range(2):  # some of DeepSpeed's buffers appear with the first update
        if step:
            engine.step()
            state.update_ema()
        for each in inputs:
            engine.backward(sum(family.losses(engine, each).sums.values()), scale_wrt_gas=False)
    measured = sum(each.nbytes() for at, each in live_storages().items() if at not in before)
    engine.step()
    engine.destroy()
    return estimate, max(ranks.gather(measured))


def run_rank(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    ranks, worst = Ranks.from_environment(), 0.0
    ranks.connect(loader_workers=0)
    gc.freeze()  # DeepSpeed collects garbage often, and need not walk the libraries each time
    cases = list(itertools.product(CONFIGS, PRECISIONS, TRAINED))
    cases.append(("zero3_hybrid", "bf16", "all"))  # DeepSpeed sets it up only once in a process
    for name, precision, trained in cases:
        estimate, measured = compare(ranks, name, *PRECISIONS[precision], *TRAINED[trained])
        worst = max(worst, abs(error := estimate / measured - 1))
        if ranks.is_first:
            case = f"{ranks.count} rank(s)  {name:<14}{precision:<18}{trained:<5}"
            sizes = f"{estimate / 2**20:6.1f} MiB estimated, {measured / 2**20:6.1f} measured"
            print(f"{case}{sizes}  {error:+.1%}", flush=True)
    if ranks.is_first:
        print(f"{ranks.count} rank(s): the largest error is {worst:.1%}", flush=True)
    ranks.disconnect()


def main() -> None:
    context = multiprocessing.get_context("spawn")
    for count in map(int, sys.argv[1:] or (1, 2, 4)):
        ranks = [context.Process(target=run_rank, args=(e,)) for e in local_environments(count)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        if any(rank.exitcode for rank in ranks):
            sys.exit("A rank failed.")


if __name__ == "__main__":
    main()
