"""How full, how even and how quickly planned the steps of `bagel/pretrain` are on many ranks.

The planner, the family and the bin-packing are the real ones. The indexes are synthetic, as
BAGEL's data is not published: `image_size` and the `*_sample` functions state the distribution.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ds_train.data.binpack import bin_pack
from ds_train.data.dataset import IndexedSource
from ds_train.data.index import Problems, summarize, write_index, write_measures
from ds_train.data.planner import Planner, StepPlan
from ds_train.data.records.buckets import Size
from ds_train.data.records.parsing import Member
from ds_train.data.shards import Shard
from ds_train.data.sources.caching import Job
from ds_train.data.sources.reader import IndexRow, Scan
from ds_train.data.sources.tar import TarReader
from ds_train.families import load_family, load_recipe
from ds_train.families.unified.data.documents import Entry, Role, Task, to_measures
from ds_train.families.unified.recipe import UnifiedSource
from ds_train.family import Family

TOKENS_PER_RANK = 32_768
ASPECTS = (1, 4 / 3, 3 / 2, 16 / 9)
Rng = np.random.Generator
Synthetic = tuple[Task, list[Size], list[Entry[int]]]


class Step(NamedTuple):
    plan: StepPlan
    assigned: list[list[list[int]]]
    seconds: tuple[float, float]
    """Of this process's CPU, for planning and for bin-packing."""


def around(median: float, spread: float, rng: Rng) -> int:
    return max(round(median * rng.lognormal(0, spread)), 1)


def image_size(rng: Rng) -> Size:
    """Half have a camera's aspect ratio, and a third are upright."""
    long = min(max(around(1024, 0.5, rng), 256), 6000)
    aspect = ASPECTS[rng.integers(len(ASPECTS))] if rng.random() < 0.5 else rng.uniform(1, 2)
    short = round(long / aspect)
    return (short, long) if rng.random() < 1 / 3 else (long, short)


def wordings(median: int, rng: Rng) -> list[int]:
    return [around(median, 0.7, rng) for _ in range(rng.integers(1, 4))]


def generation_sample(rng: Rng) -> Synthetic:
    entries = [Entry(Role.PROMPT, wordings(60, rng)), Entry(Role.DRAWN, [0])]
    return Task.DRAW, [image_size(rng)], entries


def edit_sample(rng: Rng) -> Synthetic:
    """A chain of one to three edits."""
    steps, entries = int(rng.integers(1, 4)), [Entry(Role.GIVEN, [0])]
    for step in range(1, steps + 1):
        entries += [Entry(Role.JOINED, wordings(32, rng))] * (step > 1)
        entries += [Entry(Role.PROMPT, wordings(15, rng)), Entry(Role.DRAWN, [step])]
    return Task.EDIT, [image_size(rng)] * (steps + 1), entries


def conversation_sample(rng: Rng) -> Synthetic:
    """A tenth have no image, and a tenth two to four. Half of the turns are the last."""
    count = int(rng.choice([0, 1, rng.integers(2, 5)], p=[0.1, 0.8, 0.1]))
    entries = [Entry(Role.SEEN, [number]) for number in range(count)]
    for _ in range(rng.geometric(0.5)):
        entries.append(Entry(Role.PROMPT, [around(25, 0.8, rng)]))
        entries.append(Entry(Role.ANSWER, [around(80, 1.2, rng)]))
    return Task.ANSWER, [image_size(rng) for _ in range(count)], entries


def write_shard(path: Path, make: Callable[[Rng], Synthetic], size: int, rng: Rng) -> Shard:
    """Its index and its measures, which are all that planning reads."""
    samples, measures = [], []
    for row in range(size):
        task, sizes, entries = make(rng)
        members = {f"{n}.jpg": Member(0, 1, *each) for n, each in enumerate(sizes)}
        samples.append(IndexRow(f"{row:09d}", members | {"json": Member(0, 1, 0, 0)}, 0.0))
        measures.append(to_measures(task, entries))
    indexed, measured = path.with_suffix(".index.npz"), path.with_suffix(".measures.npz")
    index = Job(indexed, partial(write_index, indexed, Scan(samples, path.name)))
    measuring = Job(measured, partial(write_measures, measured, measures, Problems()))
    measuring.write()
    source = UnifiedSource(path=str(path))
    return Shard(TarReader(path), index, summarize(index), range(size), source, measuring)


def write_sources(folder: Path, num_shards: int, shard_size: int) -> list[IndexedSource]:
    rng, sources = np.random.default_rng(0), []
    for make in (generation_sample, edit_sample, conversation_sample):
        paths = (folder / f"{make.__name__}-{number}.tar" for number in range(num_shards))
        shards = [write_shard(path, make, shard_size, rng) for path in paths]
        sources.append(IndexedSource(make.__name__, 1, shards))
    return sources


def family_for(num_ranks: int, accumulation: int = 1) -> Family[Any]:
    """The published recipe and sizes, without the weights."""
    packs = num_ranks * accumulation
    overrides = ["model.language={path: null}", "model.vision={path: null}"]
    overrides += [f"data.sources.{number}.mandatory={packs}" for number in (0, 2)]
    overrides.append(f"train.batch_tokens={packs * TOKENS_PER_RANK}")
    overrides.append("train.micro_batch_tokens=36864")  # the published script's
    return load_family(load_recipe("bagel/pretrain", overrides))


def steps_of(family: Family[Any], sources: Sequence[IndexedSource], ranks: int) -> Iterator[Step]:
    planner = Planner(family.recipe, sources, family.cost)
    plans = planner.steps(planner.start)
    while True:
        start = time.process_time()
        plan = next(plans)
        planned = time.process_time()
        assigned = bin_pack(plan.costs, ranks, family.recipe.train.micro_batch_tokens)
        yield Step(plan, assigned, (planned - start, time.process_time() - planned))


def evenness(family: Family[Any], steps: Sequence[Step]) -> dict[str, float]:
    """Each figure is that of the worst step."""
    fills, slowest, waited, accumulation = [], [], [], []
    for plan, assigned, _ in steps:
        work = np.array([[sum(plan.costs[n].work for n in b) for b in own] for own in assigned])
        mean = work.sum() / len(work)  # `work` is [ranks, accumulation]
        fills.append(sum(cost.tokens for cost in plan.costs) / family.recipe.train.batch_tokens)
        slowest.append(work.sum(axis=1).max() / mean - 1)
        waited.append(work.max(axis=0).sum() / mean - 1)
        accumulation.append(work.shape[1])
    return {
        "fill": min(fills),
        "slowest rank over the mean": max(slowest),
        "sum of each micro-batch's slowest over the mean": max(waited),
        "accumulation steps": max(accumulation),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    count = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        sources = write_sources(Path(folder), num_shards=16, shard_size=5000)
        for ranks, accumulation in ((8, 1), (64, 1), (64, 4), (1024, 1)):
            family = family_for(ranks, accumulation)
            figures, seconds, tokens = [], [], []
            for step in itertools.islice(steps_of(family, sources, ranks), count):
                figures.append(evenness(family, [step]))
                seconds.append(step.seconds)
                tokens += [cost.tokens for cost in step.plan.costs]
            worst = {key: max(each[key] for each in figures) for key in figures[0]}
            worst["fill"] = min(each["fill"] for each in figures)
            planning, packing = (
                1000 * statistics.median(each) for each in zip(*seconds, strict=True)
            )
            totals = [1000 * sum(each) for each in seconds]
            report = {
                "ranks": ranks,
                "samples a step": len(tokens) // count,
                "tokens at 5, 50 and 95%": np.percentile(tokens, [5, 50, 95]).round().tolist(),
                **{key: round(value, 4) for key, value in worst.items()},
                "ms, median of planning and of bin-packing": [round(planning), round(packing)],
                "ms, mean": round(statistics.mean(totals)),
                "ms, least, median and most": np.percentile(totals, [0, 50, 100]).round().tolist(),
            }
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
