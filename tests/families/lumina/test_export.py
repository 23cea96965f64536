"""Exports, loaded by stock diffusers."""

import pytest
import torch
from diffusers import AutoencoderKL, Lumina2Pipeline

from ds_train.families.lumina.model import PackIndex
from ds_train.nn.rows import patchify, unpatchify
from tests.helpers import export, train, trained_model

pytestmark = pytest.mark.timeout(200)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small, gemma):
    folder = tmp_path_factory.mktemp("exported")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "block_out_channels": [4] * 4}
    blocks |= {"up_block_types": ["UpDecoderBlock2D"] * 4, "norm_num_groups": 2}
    AutoencoderKL(**blocks).save_pretrained(folder / "vae")
    settings = [
        *small,
        f"encoders={{text: {{path: {gemma}}}, vae: {{path: {folder}, channels: 4, stride: 8}}}}",
        "model.patch_size=2",
        "data.resolutions=[32]",
        "captions.system_prompt=real",
        "flow.pooled_weight=0",
        "train.steps=4",
        "optimizer.lr=0.05",
    ]
    base = train(folder / "base", *settings).path
    adapters = ["lora={rank: 2, alpha: 6}", f"model.init_from={base}"]
    return base, train(folder / "adapted", *settings, *adapters).path


def difference(pipeline, run):
    latents, t, text = torch.randn(1, 4, 6, 8), torch.tensor([0.3]), torch.randn(1, 5, 16)
    ours = trained_model(run)[1](patchify(latents, 2), t, text[0], PackIndex.of([5], [0], [(3, 4)]))
    theirs = pipeline.transformer(latents, t, text, torch.ones(1, 5, dtype=torch.bool)).sample
    return (unpatchify(ours, 2, 3, 4) - theirs).abs().max()


def test_the_stock_pipeline_has_our_transformer_and_text_features(tmp_path, runs):
    pipeline = Lumina2Pipeline.from_pretrained(
        export(runs[1], tmp_path / "a", format="diffusers", ema=False)
    )
    assert difference(pipeline, runs[1]) < 1e-4
    family, _ = trained_model(runs[1])
    features, mask, *_ = pipeline.encode_prompt("a red picture", False)
    (text,), _ = family.recipe.sampling_texts(["a red picture"])
    ours = family.encoders.text.encode([family.encoders.text.tokenize(text)])
    torch.testing.assert_close(features[mask.bool()], ours)
    (picture,) = pipeline("a red picture", num_inference_steps=2).images
    assert picture.size == (32, 32)


def test_the_stock_pipeline_loads_the_adapters(tmp_path, runs):
    pipeline = Lumina2Pipeline.from_pretrained(
        export(runs[0], tmp_path / "a", format="diffusers", ema=False)
    )
    assert difference(pipeline, runs[1]) > 1e-2
    pipeline.load_lora_weights(
        export(runs[1], tmp_path / "b", format="diffusers", adapter=True, ema=False)
    )
    assert difference(pipeline, runs[1]) < 1e-4


@pytest.mark.parametrize("format", ["upstream", "diffusers"])
def test_a_new_run_takes_the_encoders_that_lie_beside_its_weights(
    tmp_path, hub, runs, small, format
):
    """As in the released repository, which thus needs no gated login."""
    commit = hub.push("me/lumina", export(runs[0], tmp_path / "a", format=format))
    settings = ["model={init_from: me/lumina, patch_size: 2}", "data.resolutions=[32]"]
    settings += ["encoders={text: {path: auto}, vae: {path: auto}}", "flow.pooled_weight=0"]
    run = hub.train(tmp_path / "run", *small, *settings, "train.steps=1", recipe="lumina/tiny")
    text, vae = run.checkpoint.manifest.recipe["encoders"].values()
    assert (text["path"], vae["path"], vae["channels"]) == (*[f"me/lumina@{commit}"] * 2, 4)


def test_the_stock_pipeline_loads_adapters_onto_the_base_that_came_with_them(tmp_path, runs):
    gone = f"model.init_from={tmp_path / 'gone'}"
    out = export(runs[1], tmp_path / "out", gone, format="diffusers", adapter=True, ema=False)
    pipeline = Lumina2Pipeline.from_pretrained(out / "base")
    assert difference(pipeline, runs[1]) > 1e-2
    pipeline.load_lora_weights(out)
    assert difference(pipeline, runs[1]) < 1e-4
