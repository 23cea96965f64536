import copy

import peft
import pytest
import torch
from torch import nn

from ds_train.nn.lora import LoraLinear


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
