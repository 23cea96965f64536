import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from ds_train.nn.attention import flex
from ds_train.nn.attention.flex import BLOCK, Blocks
from ds_train.nn.attention.packed import Kernels, packed_attention
from ds_train.nn.attention.patterns import Segments, Visibility, is_visible
from ds_train.nn.execution.transfer import to_device
from ds_train.objectives.masked_diffusion import Diffusion


def dense(listing):
    counts, indices = listing.counts[0, 0], listing.indices[0, 0].long()
    listed = torch.arange(len(counts)) < counts[:, None]
    return torch.zeros_like(listed).scatter(1, indices, listed)


def flex_mask(spans):
    """What the kernel applies: all of a whole block, and its mask function in a partial one."""
    blocks = spans if isinstance(spans, Blocks) else Blocks.of(np.asarray(spans))
    mask = blocks.mask()
    function = create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, device="cpu")[0, 0]
    partial, whole = dense(blocks.partial_keys), dense(blocks.whole_keys)
    assert dense(blocks.partial_queries).equal(partial.T) and not (partial & whole).any()
    assert dense(blocks.whole_queries).equal(whole.T)
    partial, whole = (
        b.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1) for b in (partial, whole)
    )
    applied = whole | (partial & function)
    assert applied.any(dim=1).all()  # even a row of padding has a softmax
    return applied if isinstance(spans, Blocks) else applied[: len(spans), : len(spans)]


def random_layout(seed):
    """Its builder, and its dense mask."""
    rng = np.random.default_rng(seed)
    lengths = rng.choice([1, 3, 40, 128, 130, 400], rng.integers(1, 5)).tolist()
    if seed % 3 < 2:
        mask = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in lengths))
        return lambda: Segments.of(lengths, seed % 3 == 1), mask.tril() if seed % 3 else mask
    tables = [Diffusion(0, int(rng.choice([4, 32]))).spans(n, rng.integers(n)) for n in lengths]
    masks = [is_visible(torch.from_numpy(table), torch.arange(len(table))) for table in tables]
    return lambda: Visibility.of(tables), torch.block_diag(*masks)


def with_flex(build):
    return Kernels("flex", "flex").applied_to(build())


@pytest.mark.parametrize("seed", range(24))
def test_the_blocks_and_the_mask_function_make_the_dense_mask(seed):
    build, mask = random_layout(seed)
    applied = flex_mask(with_flex(build).blocks)
    assert applied[: len(mask), : len(mask)].equal(mask)
    assert not applied[: len(mask), len(mask) :].any()


def test_block_diffusion_visits_under_a_third_of_the_blocks():
    blocks = Blocks.of(Diffusion(0, 32).spans(2048, 0))
    whole, partial = blocks.whole_keys.counts.sum(), blocks.partial_keys.counts.sum()
    assert whole + partial < 32**2 / 3 and partial < whole / 2


def inputs_for(mask, dim):
    torch.manual_seed(0)
    return [torch.randn(len(mask), heads, dim) for heads in (6, 2, 2)]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_forward_pass_equals_sdpa_on_the_cpu(monkeypatch, is_fused):
    """Only the fused kernel reads the blocks, and it takes a C++ compiler and a minute."""
    if not is_fused:
        monkeypatch.setattr(flex, "_compiled", lambda: flex._attend)
    for seed in range(3):
        build, mask = random_layout(seed)
        inputs = inputs_for(mask, 12)
        found = packed_attention(*inputs, with_flex(build))
        torch.testing.assert_close(found, packed_attention(*inputs, build()))


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "dtype"), [(96, torch.bfloat16), (12, torch.float32)])
def test_outputs_and_gradients_on_a_gpu_equal_the_cpus(dim, dtype):
    for seed in range(6):
        build, mask = random_layout(seed)
        inputs = [x.requires_grad_() for x in inputs_for(mask, dim)]
        layout = to_device(with_flex(build), torch.device("cuda"))
        found = packed_attention(*(x.to("cuda", dtype) for x in inputs), layout).float().cpu()
        expected, direction = packed_attention(*inputs, build()), torch.randn_like(found)
        results = [(y, *torch.autograd.grad(y, inputs, direction)) for y in (found, expected)]
        tolerance = 5e-2 if dtype == torch.bfloat16 else 1e-3
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
