import random

import pytest
import torch
import torch.nn.functional as F

from ds_train.data.loader import to_device
from ds_train.nn.attention import Segments, flash_attention, packed_attention


def with_dense_mask(query, key, value, lengths):
    sequence = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = F.scaled_dot_product_attention(q, k, v, sequence == sequence[:, None], enable_gqa=True)
    return output[0].transpose(0, 1)


def assert_equals_dense(lengths, dim, device="cpu", dtype=torch.float32, **tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), heads, dim, requires_grad=True) for heads in (4, 2, 2)]
    segments = to_device(Segments.of(lengths), torch.device(device))
    ours = packed_attention(*(x.to(device, dtype) for x in inputs), segments).float().cpu()
    dense = with_dense_mask(*inputs, lengths)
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


def test_the_flash_path_pads_and_restores_odd_head_sizes():
    query, key = (torch.empty(9, heads, 108, device="meta", dtype=torch.half) for heads in (6, 2))
    segments = to_device(Segments.of([4, 5]), torch.device("meta"))
    assert flash_attention(query, key, key, segments).shape == query.shape


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [96, 108])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_cuda_kernels_equal_dense_attention(dim, dtype):
    assert_equals_dense([130, 130, 1, 0, 257], dim, "cuda", dtype, atol=5e-2, rtol=5e-2)
