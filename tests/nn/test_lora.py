import copy

import peft
import pytest
import torch
from torch import nn

from ds_train.nn.execution.compiling import Compiler
from ds_train.nn.lora import LoraLinear
from ds_train.recipe.option_schema import LoraSection


@pytest.mark.parametrize("shape", [(5,), (2, 3), (0,)])
@pytest.mark.parametrize(("alpha", "bias"), [(2, False), (6, True)])
def test_an_adapted_layer_computes_what_pefts_does(shape, alpha, bias):
    torch.manual_seed(0)
    layer = nn.Linear(8, 6, bias)
    config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["0"], init_lora_weights=False)
    (theirs,) = peft.inject_adapter_in_model(config, nn.Sequential(copy.deepcopy(layer)))
    ours = LoraLinear(layer, 2, alpha / 2)
    ours.lora_A.weight, ours.lora_B.weight = (
        each["default"].weight for each in (theirs.lora_A, theirs.lora_B)
    )
    x = torch.randn(*shape, 8, requires_grad=True)

    def results(module):
        wanted = x, ours.lora_A.weight, ours.lora_B.weight
        return (output := module(x)), torch.autograd.grad(output.square().sum(), wanted)

    torch.testing.assert_close(results(ours), results(theirs))


def test_a_compiled_layer_computes_what_the_eager_one_does():
    torch.manual_seed(0)
    layer, x = LoraLinear(nn.Linear(8, 6), 2, 3.0), torch.randn(5, 8, requires_grad=True)

    def results(module):
        wanted = x, layer.lora_A.weight, layer.lora_B.weight
        return (output := module(x)), torch.autograd.grad(output.square().sum(), wanted)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled), results(layer))


@pytest.mark.parametrize("bias", [False, True])
def test_dora_and_rslora_compute_what_pefts_do(bias):
    torch.manual_seed(0)
    layer, settings = nn.Linear(8, 6, bias), LoraSection(rank=3, alpha=5, rslora=True)
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["0"], use_dora=True, use_rslora=True
    )
    (theirs,) = peft.inject_adapter_in_model(config, nn.Sequential(copy.deepcopy(layer)))
    ours = LoraLinear(layer, 3, settings.scale, dora=True)
    down, up, lengths = (
        each["default"].weight
        for each in (theirs.lora_A, theirs.lora_B, theirs.lora_magnitude_vector)
    )
    ours.lora_A.weight, ours.lora_B.weight, growth = down, up, ours.lora_growth.weight
    up.data.normal_()
    lengths.data += growth.data.normal_()
    x = torch.randn(2, 5, 8, requires_grad=True)

    def results(module, last):
        return (output := module(x)), torch.autograd.grad(
            output.square().sum(), (x, down, up, last)
        )

    torch.testing.assert_close(results(ours, growth), results(theirs, lengths))


def test_dropout_scales_each_rows_ranks_and_new_sizes_need_no_new_graph():
    torch.manual_seed(0)
    layer, graphs = LoraLinear(nn.Linear(8, 6), 2, 3.0), []
    down, up = layer.lora_A.weight, layer.lora_B.weight
    Compiler().compile(layer)  # for its settings
    compiled = torch.compile(layer, backend=lambda g, _: graphs.append(g) or g, dynamic=True)
    for rows in (5, 7, 11):
        x, layer.dropout = torch.randn(rows, 8, requires_grad=True), torch.rand(rows, 2)
        expected = x @ layer.weight.T + layer.bias + 3 * (x @ down.T * layer.dropout) @ up.T
        results = [
            (output, torch.autograd.grad(output.square().sum(), (x, down, up)))
            for output in (expected, layer(x), compiled(x))
        ]
        torch.testing.assert_close(results[1:], results[:1] * 2)
    assert len(graphs) == 1
