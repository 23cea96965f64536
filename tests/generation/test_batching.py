"""The scheduler and the KV cache, against what each sequence would have got alone."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from ds_train.generation.batching import run_batched
from ds_train.generation.kv_cache import CachedAttention, Continuation, KVCache


@pytest.mark.parametrize("seed", range(20))
def test_each_decoding_gets_its_own_replies_within_the_limits(seed):
    rng, passes = random.Random(seed), []
    plans = [[rng.randint(1, 30) for _ in range(rng.randint(0, 5))] for _ in range(25)]
    batch_size, batch_tokens = rng.randint(1, 8), rng.randint(10, 100)

    def decoding(number):
        replies = []
        for size in plans[number]:
            replies += yield [SimpleNamespace(tokens=size, owner=number)]
        return replies

    def serve(requests):
        passes.append([each.tokens for each in requests])
        return [(each.owner, each.tokens) for each in requests]

    outputs = list(run_batched(map(decoding, range(25)), serve, batch_size, batch_tokens))
    assert outputs == [[(number, size) for size in plan] for number, plan in enumerate(plans)]
    assert all(0 < len(sizes) <= batch_size for sizes in passes)
    assert all(sum(sizes) <= batch_tokens or len(sizes) == 1 for sizes in passes)


def test_a_rank_with_nothing_to_do_runs_as_long_as_the_others():
    others, passes = iter([True, True, False]), []

    def serve(requests):
        passes.append(requests)
        return []

    assert not list(run_batched([], serve, 4, 99, lambda _: [next(others)]))
    assert passes == [[], []]


@pytest.mark.parametrize("seed", range(12))
def test_cached_attention_equals_attention_over_each_whole_sequence(seed):
    """Any earlier cache may be continued, also several times, and in any company."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    known, latest = [(KVCache(), torch.empty(2, 0, 1, 4))], []  # with their keys and values
    for _ in range(25):
        chosen = (
            latest if latest and rng.random() < 0.6 else rng.choices(known, k=rng.randint(1, 4))
        )
        length = rng.choice([1, 1, 4, 70, None])
        continuations = []
        for cache, _ in chosen:
            count = length or rng.randint(1, 3)
            kept = rng.choice([count, count, rng.randint(0, count)])
            continuations.append(Continuation(cache, count, rng.choice([1, 4, None]), kept, kept))
        sizes = [each.length for each in continuations]
        query, new = torch.randn(sum(sizes), 2, 4), torch.randn(2, sum(sizes), 1, 4)
        attention = CachedAttention(continuations, torch.device("cpu"))
        outputs, latest = attention(0, query, *new).split(sizes), []
        for n, (cache, _, block_size, kept, _) in enumerate(continuations):
            whole = torch.cat([chosen[n][1], new.split(sizes, 1)[n]], 1)
            blocks = torch.arange(whole.shape[1]) // (block_size or whole.shape[1])
            expected = F.scaled_dot_product_attention(
                query.split(sizes)[n].transpose(0, 1),
                *whole.transpose(1, 2).expand(-1, 2, -1, -1),
                blocks[cache.length :, None] >= blocks,
            )
            torch.testing.assert_close(outputs[n], expected.transpose(0, 1), atol=1e-5, rtol=0)
            latest.append((attention.caches[n], whole[:, : cache.length + kept]))
        known += latest
