"""The buffers of coalesced collectives. The engine's tests cover them with real ranks."""

import random

import pytest
import torch

from ds_train.distributed import coalescing


@pytest.mark.parametrize("seed", range(20))
def test_each_rank_gets_its_partitions_and_the_tensors_come_back(seed):
    rng = random.Random(seed)
    ranks, sizes = rng.randint(1, 9), [rng.randint(1, 30) for _ in range(rng.randint(1, 4))]
    tensors, lengths = [torch.randn(size) for size in sizes], [-(-size // ranks) for size in sizes]
    buffer = coalescing.interleave(tensors, ranks)
    assert buffer.is_contiguous() and buffer.count_nonzero() == sum(sizes)
    torch.testing.assert_close(coalescing.deinterleave(buffer, lengths, sizes), tensors)
    for rank in range(ranks):
        expected = [
            each[rank * n : (rank + 1) * n] for each, n in zip(tensors, lengths, strict=True)
        ]
        found = coalescing.own_partitions(buffer[rank], sizes, rank, ranks)
        torch.testing.assert_close(found, expected)
