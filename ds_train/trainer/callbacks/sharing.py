"""Shares generation out over the ranks, whose forward passes stay in lock-step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from ds_train.distributed.ranks import Ranks
from ds_train.family import Family
from ds_train.generation.batching import AnyRank, alone

T = TypeVar("T")
R = TypeVar("R")


def share_out(
    family: Family[Any],
    ranks: Ranks,
    items: Sequence[T],
    work: Callable[[Sequence[T], AnyRank], Iterable[R]],
) -> list[R]:
    """A result for each item, on every rank. Collective."""
    if ranks.count == 1 or not family.is_batched:  # ZeRO-3 then needs all to do the same
        return list(work(items, alone))

    def any_rank(flags: Sequence[bool]) -> list[bool]:
        return ranks.sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    shares = ranks.gather(list(work(items[ranks.rank :: ranks.count], any_rank)))
    return [shares[n % ranks.count][n // ranks.count] for n in range(len(items))]
