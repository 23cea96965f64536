import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ds_train.nn.attention.packed import Kernels, packed_attention
from ds_train.nn.attention.patterns import Segments, Visibility, count_pairs, is_visible
from ds_train.nn.execution.transfer import to_device
from ds_train.objectives.masked_diffusion import Diffusion


def with_dense_mask(query, key, value, mask):
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return output[0].transpose(0, 1)


def assert_equals_dense(lengths, dim, device="cpu", dtype=torch.float32, causal=False, **tolerance):
    sequence = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    mask = sequence == sequence[:, None]
    kernels = Kernels("sdpa" if dtype == torch.float32 else "flash")
    segments = kernels.applied_to(Segments.of(lengths, causal))
    assert_equals_mask(segments, mask.tril() if causal else mask, dim, device, dtype, **tolerance)


def assert_equals_mask(layout, mask, dim, device, dtype=torch.float32, **tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(len(mask), heads, dim, requires_grad=True) for heads in (4, 2, 2)]
    segments = to_device(layout, torch.device(device))
    ours = packed_attention(*(x.to(device, dtype) for x in inputs), segments).float().cpu()
    dense = with_dense_mask(*inputs, mask)
    direction = torch.randn_like(dense)
    torch.testing.assert_close(ours, dense, **tolerance)
    gradients = [torch.autograd.grad(output, inputs, direction) for output in (ours, dense)]
    torch.testing.assert_close(*gradients, **tolerance)


@pytest.mark.parametrize("seed", range(15))
def test_each_token_sees_its_own_sequence(seed):
    rng = random.Random(seed)
    assert_equals_dense([4, *rng.choices([0, 1, 4, 9], k=rng.randint(0, 8))], dim=6)


def test_an_empty_pack_reaches_every_input():
    inputs = [torch.zeros(0, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    output = packed_attention(*inputs, Segments.of([]))
    assert output.shape == (0, 4, 8)
    assert len(torch.autograd.grad(output.sum(), inputs)) == 3


@pytest.mark.parametrize("causal", [False, True])
def test_the_flash_path_pads_and_rescales_odd_head_sizes(monkeypatch, causal):
    """The kernel needs a GPU, so SDPA takes its place, with the same demands and the same scale."""

    def varlen_attn(query, key, value, boundaries, *_, window_size):
        assert query.shape[2] % 8 == 0 and key.shape == query.shape
        segments = Segments.of(boundaries.diff().tolist(), causal=window_size[1] == 0)
        return packed_attention(query, key, value, segments)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    mask = torch.block_diag(torch.ones(4, 4), torch.ones(5, 5)).bool()
    segments = Kernels("flash").applied_to(Segments.of([4, 5], causal))
    assert segments.uses_flash
    assert_equals_mask(segments, mask.tril() if causal else mask, 108, "cpu", atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [96, 108])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_cuda_kernels_equal_dense_attention(dim, dtype):
    assert_equals_dense([130, 130, 1, 0, 257], dim, "cuda", dtype, atol=5e-2, rtol=5e-2)


@pytest.mark.parametrize("seed", range(8))
def test_causal_sequences(seed):
    rng = random.Random(seed)
    assert_equals_dense([4, *rng.choices([0, 1, 4, 9], k=rng.randint(0, 8))], dim=6, causal=True)


@pytest.mark.gpu
def test_causal_cuda_kernels_equal_dense_attention():
    assert_equals_dense([130, 1, 257], 64, "cuda", torch.bfloat16, True, atol=5e-2, rtol=5e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(12))
def test_any_two_runs_of_keys_equal_a_dense_mask(seed, device):
    rng = np.random.default_rng(seed)
    tables = []
    for length in rng.choice([1, 3, 40, 130, 600], rng.integers(1, 6)):
        own, first = np.arange(length), np.sort(rng.integers(0, length // 3 + 1, (length, 2)))
        tables.append(np.column_stack([first, own, own + 1]))
    blocks = [is_visible(torch.from_numpy(table), torch.arange(len(table))) for table in tables]
    layout = Visibility.of(tables)
    assert_equals_mask(layout, torch.block_diag(*blocks), 8, device, atol=1e-4, rtol=1e-4)


def test_block_diffusion_reads_little_more_than_its_visible_pairs():
    spans = Diffusion(mask_id=0, block_size=32).spans(2048, 0)
    (group,) = Visibility.of([spans]).groups
    read = sum(tile.length * (stop - start) for tile in group.tiles for start, stop in tile.keys)
    assert count_pairs(spans) <= read < 1.4 * count_pairs(spans) and count_pairs(spans) == 2048**2
