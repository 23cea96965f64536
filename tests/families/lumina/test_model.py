import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from ds_train.families.lumina.architecture import SIZES, Architecture
from ds_train.families.lumina.encoders import Inputs
from ds_train.families.lumina.model import NextDiT, PackIndex, initial_value, pack_flops
from ds_train.nn.execution.transfer import to_device
from tests.helpers import build_family

SMALL = Architecture(24, 2, 2, 1, (4, 4, 4), refiner_layers=1, ffn_multiple=8)


@pytest.mark.parametrize(
    ("size", "billions"), [("2B", 2.61), ("3B", 3.73), ("4B", 4.79), ("7B", 8.25)]
)
def test_the_published_sizes_have_their_parameter_counts(size, billions):
    with torch.device("meta"):
        model = NextDiT(SIZES[size], channels=16, caption_width=2304)
    assert round(sum(p.numel() for p in model.parameters()) / 1e9, 2) == billions


@pytest.mark.parametrize("seed", range(8))
def test_an_image_comes_out_of_a_pack_as_it_would_alone(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = NextDiT(SMALL, channels=1, caption_width=5)
    captions = [torch.randn(rng.randint(0, 4), 5) for _ in range(3)]
    chosen = rng.choices(range(3), k=5)
    grids = [(rng.randint(1, 3), rng.randint(1, 3)) for _ in chosen]
    patches, t = [torch.randn(rows * columns, 4) for rows, columns in grids], torch.rand(5)

    layout = PackIndex.of([len(caption) for caption in captions], chosen, grids)
    packed = model(torch.cat(patches), t, torch.cat(captions), layout)
    alone = [
        model(
            patches[n], t[n : n + 1], captions[c], PackIndex.of([len(captions[c])], [0], [grids[n]])
        )
        for n, c in enumerate(chosen)
    ]
    torch.testing.assert_close(packed, torch.cat(alone))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **(kwargs or {}))


def operations_on_meta_device(num_images):
    """Tensors there have no values, so reading one back to the host raises an error."""
    family = build_family("flow.pooled_weight=1")
    grids = [(8, 4)] * num_images + [(6, 6)] * num_images
    grids += [(rows // 4, columns // 4) for rows, columns in grids]
    layout = to_device(PackIndex.of([7], [0] * len(grids), grids), torch.device("meta"))
    with torch.device("meta"):
        model = family.build_model()
        patches = torch.empty(len(layout.image_of_patch), 48)
        inputs = Inputs(
            patches,
            patches,
            torch.empty(len(grids)),
            torch.empty(7, 64),
            layout,
            torch.arange(len(grids) // len(family.terms)),
        )
    with Operations() as operations:
        sum(family.losses(model, inputs).sums.values()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    return operations.count


def test_a_step_reads_nothing_back_and_loops_over_no_samples():
    assert operations_on_meta_device(2) == operations_on_meta_device(30)


def test_flops_agree_with_torchs_counter():
    layout = PackIndex.of([40, 25], [0, 1], [(64, 64), (32, 48)])
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = NextDiT(SIZES["2B"], channels=16, caption_width=2304)
        inputs = torch.empty(5632, 64), torch.empty(2), torch.empty(65, 2304)
        model(*inputs, to_device(layout, torch.device("meta"))).sum().backward()
    assert pack_flops(SIZES["2B"], layout) == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize(
    ("name", "shape", "mean", "deviation"),
    [
        ("layers.0.attention.qkv.weight", (300, 100), 0, (2 / 400) ** 0.5),
        ("x_embedder.weight", (300, 100), 0, (2 / 400) ** 0.5),
        ("cap_embedder.1.weight", (300, 100), 0, 0.02),
        ("t_embedder.mlp.0.weight", (300, 100), 0, 0.02),
        ("cap_embedder.0.weight", (100,), 1, 0),
        ("x_embedder.bias", (100,), 0, 0),
        ("layers.0.adaLN_modulation.1.weight", (300, 100), 0, 0),
        ("final_layer.linear.weight", (300, 100), 0, 0),
    ],
)
def test_the_published_initialisation(name, shape, mean, deviation):
    value = initial_value(name, shape, torch.Generator().manual_seed(0))
    assert value.mean().item() == pytest.approx(mean, abs=2e-3)
    assert value.std().item() == pytest.approx(deviation, rel=0.02)
