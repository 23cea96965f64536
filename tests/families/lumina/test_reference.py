"""Against what the published code computes. Every size comes from the case files."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from ds_train.data.records.buckets import nearest_bucket
from ds_train.families import load_recipe
from ds_train.families.lumina.data import Example, View
from ds_train.families.lumina.model import NextDiT, PackIndex
from ds_train.nn.rows import patchify, unpatchify
from ds_train.objectives import flow
from tests.helpers import build_family

pytestmark = pytest.mark.reference
PASSES = ("", "low_res.")


@pytest.fixture(scope="module", params=["lumina"])
def case(request):
    folder = request.config.getoption("--reference-dir") / request.param
    arguments = json.loads((folder / "model_args.json").read_text())
    expected = json.loads((folder / "case.json").read_text())
    tensors = load_file(folder / "case.safetensors")
    settings = {
        "width": arguments["dim"],
        "layers": arguments["n_layers"],
        "refiner_layers": arguments["n_refiner_layers"],
        "heads": arguments["n_heads"],
        "kv_heads": arguments["n_kv_heads"] or arguments["n_heads"],
        "rope_dims": arguments["axes_dims"],
        "patch_size": arguments["patch_size"],
        "ffn_multiple": arguments["multiple_of"],
        "ffn_multiplier": arguments["ffn_dim_multiplier"] or 1,
        "norm_eps": arguments["norm_eps"],
        "qk_norm": arguments["qk_norm"],
        "qk_norm_eps": expected["qk_norm_eps"],
    }
    family = build_family(
        f"model={json.dumps(settings)}",
        f"encoders.vae={{channels: {arguments['in_channels']}}}",
        f"data.resolutions=[{512 * arguments['patch_size']}]",
        "flow.pooled_weight=1",
    )
    model = NextDiT(family.shape, arguments["in_channels"], arguments["cap_feat_dim"])
    weights = family.published_weights(str(folder), ema=False)
    model.load_state_dict({name: tensor.read() for name, tensor in weights.items()})
    numbers = range(expected["num_samples"])
    return SimpleNamespace(
        expected=expected,
        tensors=tensors,
        family=family,
        model=model,
        patch=arguments["patch_size"],
        captions=[tensors["cap_feats"][n][tensors["cap_mask"][n].bool()] for n in numbers],
        each=lambda prefix, name: [tensors[f"{prefix}sample{n}.{name}"] for n in numbers],
    )


def grid(latent, patch):
    return latent.shape[1] // patch, latent.shape[2] // patch


def losses_of(case, numbers):
    """Through the family's own collation, pooling and loss, with the encoders' outputs given."""
    examples = []
    for n in numbers:
        views = [
            View(
                grid(noise := case.each(prefix, "noise")[n], case.patch),
                case.tensors[f"{prefix}t"][n].item(),
                patchify(noise[None], case.patch),
            )
            for prefix in PASSES
        ]
        pixels = torch.full((*case.each("", "latent")[n].shape[1:], 3), n, dtype=torch.uint8)
        examples.append(Example(pixels, (n,) * len(case.captions[n]), views))

    def latents_of(pixels):
        marks = ((pixels[:, 0, 0, 0] + 1) * 127.5).round().long()
        return torch.stack([case.each("", "latent")[n] for n in marks])

    family = case.family
    family.encoders.codec = SimpleNamespace(encode=latents_of)
    family.encoders.text = SimpleNamespace(
        encode=lambda texts: torch.cat([case.captions[text[0]] for text in texts])
    )
    return family.losses(case.model, family.prepare(family.collate(examples))).sums


@pytest.mark.parametrize("prefix", PASSES, ids=["full", "pooled"])
def test_outputs(case, prefix):
    t = case.tensors[f"{prefix}t"]
    noisy = list(map(flow.noised, case.each(prefix, "latent"), case.each(prefix, "noise"), t))
    torch.testing.assert_close(noisy, case.each(prefix, "x_t"), atol=1e-4, rtol=0)

    grids = [grid(x, case.patch) for x in noisy]
    layout = PackIndex.of([len(text) for text in case.captions], range(len(grids)), grids)
    patches = torch.cat([patchify(x[None], case.patch) for x in noisy])
    packed = case.model(patches, t, torch.cat(case.captions), layout)
    outputs = [
        unpatchify(rows, case.patch, *size)[0]
        for rows, size in zip(packed.split(list(map(math.prod, grids))), grids, strict=True)
    ]
    torch.testing.assert_close(outputs, case.each(prefix, "output"), atol=1e-4, rtol=0)


def test_losses(case):
    count = case.expected["num_samples"]
    together = losses_of(case, range(count))
    alone = [losses_of(case, [n]) for n in range(count)]
    for term, key in (("flow", "loss"), ("pooled", "low_res_loss")):
        assert together[term].item() / count == pytest.approx(case.expected[key], rel=1e-5)
        per_sample = [sums[term].item() for sums in alone]
        assert per_sample == pytest.approx(case.expected[f"{key}_per_sample"], rel=1e-5)


def test_gradient_norms(case):
    count = case.expected["num_samples"]
    term = {"loss": "flow", "low_res_loss": "pooled"}[case.expected["grad_loss"]]
    case.model.zero_grad()
    (losses_of(case, range(count))[term] / count).backward()
    norms = {name: value.grad.norm().item() for name, value in case.model.named_parameters()}
    expected = {k: norm for k, norm in case.expected["grad_norms"].items() if norm is not None}
    torch.testing.assert_close(norms, expected, rtol=1e-4, atol=1e-7)


def test_crop_tables(case):
    for size, expected in case.expected["crop_sizes"].items():
        overrides = ["data.sources=[{path: unused}]", f"data.resolutions=[{size}]"]
        recipe = load_recipe("lumina/finetune", overrides)
        buckets = recipe.buckets(recipe.data.resolutions[0])
        assert [list(bucket) for bucket in buckets] == expected
        for choice in case.expected["crop_choices"]:
            assert list(nearest_bucket(tuple(choice["image"]), buckets)) == choice[f"crop_{size}"]


def test_time_shift(case):
    for row in case.expected["time_shift"]:
        shift = flow.shift_for_length(row["seq_len"])
        assert math.log(shift) == pytest.approx(row["mu"], abs=1e-6)
        assert flow.shift_time(row["t"], shift) == pytest.approx(row["shifted"], abs=1e-6)
    shift = flow.shift_for_length(case.expected["shift_seq_len"])
    for prefix in PASSES:
        shifted = flow.shift_time(case.tensors[f"{prefix}t_unshifted"], shift)
        torch.testing.assert_close(shifted, case.tensors[f"{prefix}t"], atol=1e-6, rtol=0)
