"""Bin-packing a step's samples into micro-batches, the same number for every rank."""

import bisect
import heapq
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ds_train.data.samples import Cost


class _Load(NamedTuple):
    work: float
    tokens: int
    tiles: int
    batch: int


def bin_pack(
    costs: Sequence[Cost], num_ranks: int, max_tokens: int, max_tiles: int | None = None
) -> list[list[list[int]]]:
    """Positions in `costs`, as [rank][micro-batch][sample]. A micro-batch may be empty.

    ZeRO-3 makes ranks wait for each other at every layer, so each gradient accumulation step must
    be even across them, not only their totals.
    """
    heaviest_first = sorted(range(len(costs)), key=lambda sample: -costs[sample].work)
    has_tiles = any(cost.tiles for cost in costs)

    def has_room(load: _Load, cost: Cost) -> bool:
        tiles_fit = max_tiles is None or load.tiles + cost.tiles <= max_tiles
        return tiles_fit and load.tokens + cost.tokens <= max_tokens

    @cache
    def fill(accumulation: int) -> list[list[int]] | None:
        batches: list[list[int]] = [[] for _ in range(accumulation * num_ranks)]
        loads = [_Load(0.0, 0, 0, batch) for batch in range(len(batches))]  # a heap
        for sample in heaviest_first:
            cost, passed_over = costs[sample], []
            while batches[loads[0].batch] and not has_room(loads[0], cost):
                # Tiles are much work for few tokens, so a batch heavy with them may have room.
                passed_over.append(heapq.heappop(loads))
                if not (loads and has_tiles):
                    return None
            work, tokens, tiles, batch = loads[0]
            batches[batch].append(sample)
            load = _Load(work + cost.work, tokens + cost.tokens, tiles + cost.tiles, batch)
            heapq.heapreplace(loads, load)
            for load in passed_over:
                heapq.heappush(loads, load)
        return [sorted(batches[load.batch]) for load in sorted(loads, reverse=True)]

    total = sum(min(cost.tokens, max_tokens) for cost in costs)
    fewest = max(math.ceil(total / (max_tokens * num_ranks)), 1)
    counts = range(fewest, max(math.ceil(len(costs) / num_ranks), fewest) + 1)
    enough = 0 if fill(fewest) else bisect.bisect_left(counts, True, key=lambda n: bool(fill(n)))
    batches = fill(counts[enough])
    assert batches is not None  # with the most micro-batches, each sample is alone
    return [batches[rank::num_ranks] for rank in range(num_ranks)]
