"""The routed experts against transformers' loop over experts.

Without a GPU, they cover the routing on PyTorch's grouped matmul, and with TRITON_INTERPRET=1 the
Triton kernels' own known case.
"""

import os

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import Glm4MoeConfig
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeMoE

from ds_train.nn import grouped
from ds_train.nn.experts import RoutedExperts

ON_A_GPU = [
    pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (torch.bfloat16, torch.float16)
]


@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float32), *ON_A_GPU])
@pytest.mark.parametrize(
    ("tokens", "count", "width", "is_trained"),
    [(1, 4, 72, True), (150, 6, 72, True), (70, 5, 72, False), (9, 4, 13, True)],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_outputs_and_gradients_are_those_of_the_loop(
    device, dtype, tokens, count, width, is_trained, compiled
):
    torch.manual_seed(tokens)
    config = Glm4MoeConfig(hidden_size=136, moe_intermediate_size=width, n_routed_experts=count)
    config._experts_implementation = "eager"
    module = Glm4MoeMoE(config).experts.requires_grad_(is_trained)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    scores = torch.rand(tokens, count) * (torch.arange(count) != 1)  # one expert stays idle
    shares, chosen = scores.topk(2)
    hidden, direction = torch.randn(2, tokens, 136)

    def results(forward, device, dtype):
        module.to(device, dtype)
        inputs = hidden.to(device, dtype).requires_grad_(), shares.to(device).requires_grad_()
        output = forward(inputs[0], chosen.to(device), inputs[1]).float()
        wanted = [*inputs, *(each for each in module.parameters() if is_trained)]
        gradients = torch.autograd.grad(output, wanted, direction.to(device))
        return [each.float().cpu() for each in (output, *gradients)]

    expected = results(module, "cpu", torch.float32)
    torch.compiler.reset()
    ours = RoutedExperts(module)
    ours.load = torch.zeros(count, device=device, requires_grad=True)
    forward = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    for found, wanted in zip(results(forward, device, dtype), expected, strict=True):
        assert (found - wanted).norm() <= (1e-5 if dtype == torch.float32 else 2e-2) * wanted.norm()
    if tokens > 1:
        inputs = hidden.to(device, dtype), chosen.to(device), shares.to(device).requires_grad_()
        checkpoint(forward, *inputs, use_reentrant=False).sum().backward()
        assert ours.load.grad.tolist() == chosen.flatten().bincount(minlength=count).tolist()
    if device == "cuda" or os.environ.get("TRITON_INTERPRET"):
        assert grouped._triton_kernels(torch.empty(0, device=device).device, dtype)
