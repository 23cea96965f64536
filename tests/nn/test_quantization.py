"""Quantized weights, against bitsandbytes' codes and against plain matmuls.

Without a GPU, the Triton kernel runs where Triton is installed and TRITON_INTERPRET=1 is set.
"""

import os
import random

import pytest
import torch

from ds_train.checkpoint.format import Slice
from ds_train.checkpoint.weights import LazyTensor
from ds_train.nn import nf4, quantization
from ds_train.nn.quantization import QuantizedWeight, dequantize, quantize

CPU = torch.device("cpu")
DEVICES = [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]
# What bitsandbytes 0.51 makes of these rows, with blocks of 32.
ROWS = (torch.arange(128.0) * 37 % 101 - 50).view(2, 64) * torch.tensor([[1.0], [2**-9]])
NF4_CODES = (
    "04c16e29f3b05d17e29f3c05d18e2af4c16e19f3b05d17e29f3b05d18e2af4c0"
    "6e18e3b04d17e29f3b05d17e2af4c06d18e2a04c16e29f3b05d17e29f3c05d18"
)
NF4_VALUES = [-50.0, -14.222068786621094, 22.035491943359375, -34.80963897705078]
INT8_CODES = [-127, -33, 61, -102, -8, 86, -76, 18]


def quantized(values, kind):
    weight = QuantizedWeight(values, kind)
    weight.load(LazyTensor.of(values.shape, values.clone), torch.float32, values.device)
    return weight


@pytest.mark.parametrize(("device", "_"), DEVICES)
def test_the_codes_are_those_of_bitsandbytes(device, _):
    codes, scales = quantize(ROWS.to(device), torch.uint8)
    assert bytes(codes.flatten().tolist()).hex() == NF4_CODES
    assert scales.view(torch.float32).flatten().tolist() == [50.0, 49.0, 0.095703125, 0.09765625]
    assert dequantize(codes, scales, 64, torch.float32)[0, :4].tolist() == NF4_VALUES
    assert quantize(ROWS.to(device), torch.int8)[0][0, :8].tolist() == INT8_CODES
    if device == "cuda" or os.environ.get("TRITON_INTERPRET"):
        assert nf4._with_triton(codes.device) is not nf4._expand


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.01), ("nf4", 0.11)])
@pytest.mark.parametrize("width", [5, 64, 200])
def test_rows_of_any_width_and_of_zeros_come_back_close(kind, error, width):
    values = torch.randn(3, 40, width, generator=torch.Generator().manual_seed(0))
    values[1, 7] = 0
    back = quantized(values, kind).dequantized(torch.float32)
    assert (back - values).norm() < error * values.norm() and not back[1, 7].any()


@pytest.mark.parametrize("seed", range(20))
def test_a_ranks_share_is_that_of_the_whole_tensor(monkeypatch, seed):
    rng = random.Random(seed)
    kind, ranks, first = rng.choice(["int8", "nf4"]), rng.randint(1, 12), rng.randint(0, 3)
    values = torch.randn(first + rng.randint(1, 7), rng.randint(1, 150))
    whole, source = quantized(values[first:], kind), LazyTensor.of(values.shape, values.clone)
    monkeypatch.setattr(quantization, "_ELEMENTS_AT_ONCE", rng.randint(1, 300))
    for rank in range(ranks):
        expected = []
        for flat in (whole.codes.view(-1), whole.scales.view(-1)):
            start = min(rank * (length := -(-len(flat) // ranks)), len(flat))
            expected.append(Slice(flat[start : start + length], start))
        held = [Slice(torch.zeros_like(own), start) for own, start in expected]
        whole.load(source, torch.float32, CPU, held, first * values.shape[1])
        torch.testing.assert_close(held, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize("kind", ["int8", "nf4"])
@pytest.mark.parametrize("ends", [None, [3, 3, 10]])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_matmul_keeps_no_weight_for_its_backward_pass(device, dtype, kind, ends, compiled):
    weight = quantized(torch.randn(*([3] if ends else []), 24, 72, device=device), kind)
    x = torch.randn(10, 72, device=device, dtype=dtype, requires_grad=True)
    stacked = weight.dequantized(dtype)
    own = stacked[[0] * 3 + [2] * 7] if ends else stacked.expand(10, -1, -1)  # by row
    expected = (own.float() @ x.float()[:, :, None])[:, :, 0]

    torch.compiler.reset()
    forward = torch.compile(weight, backend="aot_eager", fullgraph=True) if compiled else weight
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = forward(x, ends and torch.tensor(ends, dtype=torch.int32, device=device)).float()
    assert saved and not any(each.is_floating_point() for each in saved)
    gradients = [torch.autograd.grad(y.square().sum(), x)[0].float() for y in (found, expected)]
    for ours, theirs in ((found, expected), gradients):
        assert (ours - theirs).norm() < (1e-5 if dtype == torch.float32 else 2e-2) * theirs.norm()
