"""Dealing a step's samples into micro-batches, the same number for every rank."""

import bisect
import heapq
import math
from collections.abc import Sequence
from functools import cache

from ds_train.data.samples import Cost


def deal(costs: Sequence[Cost], num_ranks: int, max_tokens: int) -> list[list[list[int]]]:
    """Positions in `costs`, as [rank][micro-batch][sample]. A micro-batch may be empty.

    ZeRO-3 makes ranks wait for each other at every layer, so it is the micro-batches of each round
    that must be even, not only the ranks' totals.
    """
    heaviest_first = sorted(range(len(costs)), key=lambda sample: -costs[sample].work)

    @cache
    def fill(num_rounds: int) -> list[list[int]] | None:
        batches: list[list[int]] = [[] for _ in range(num_rounds * num_ranks)]
        loads = [(0.0, 0, batch) for batch in range(len(batches))]  # a heap: work, tokens, batch
        for sample in heaviest_first:
            work, tokens, batch = loads[0]
            tokens += costs[sample].tokens
            if batches[batch] and tokens > max_tokens:
                return None
            batches[batch].append(sample)
            heapq.heapreplace(loads, (work + costs[sample].work, tokens, batch))
        return [sorted(batches[batch]) for _, _, batch in sorted(loads, reverse=True)]

    total = sum(min(cost.tokens, max_tokens) for cost in costs)
    fewest = max(math.ceil(total / (max_tokens * num_ranks)), 1)
    rounds = range(fewest, max(math.ceil(len(costs) / num_ranks), fewest) + 1)
    enough = 0 if fill(fewest) else bisect.bisect_left(rounds, True, key=lambda n: bool(fill(n)))
    batches = fill(rounds[enough])
    assert batches is not None  # with the most rounds, each sample is alone
    return [batches[rank::num_ranks] for rank in range(num_ranks)]
