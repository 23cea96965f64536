"""With a transformers text encoder and a diffusers VAE, small and random."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from ds_train.errors import UserError
from ds_train.nn.rows import patchify
from tests.commands.check.helpers import checked, refused
from tests.helpers import assert_same_state, build_family, build_planner, export, train

CPU = torch.device("cpu")


@pytest.mark.parametrize("cache", [0, 2])
def test_text_features_are_the_last_hidden_state_but_one(gemma, cache):
    from transformers import AutoModel

    family = build_family(f"encoders.text={{path: {gemma}, cache: {cache}, max_tokens: 4}}")
    family.load_encoders(CPU, torch.float32)
    texts = [
        family.encoders.text.tokenize(text) for text in ("", "a red picture of a", "red", "red")
    ]
    assert texts[:3] == [(1,), (1, 3, 7, 4), (1, 7)]
    stock = AutoModel.from_pretrained(gemma)
    expected = [
        stock(torch.tensor([t]), output_hidden_states=True).hidden_states[-2] for t in texts
    ]
    torch.testing.assert_close(family.encoders.text.encode([*texts, ()]), torch.cat(expected, 1)[0])


def test_latents_are_the_scaled_mode_then_pooled(small, encoders, vae):
    from diffusers import AutoencoderKL

    family = build_family(*small, *encoders)
    family.load_encoders(CPU, torch.float32)
    planner = build_planner(family)
    example = family.encode(next(planner.steps(planner.start)).visits[0].read())
    pixels = example.image.permute(2, 0, 1)[None] / 255 * 2 - 1
    mode = AutoencoderKL.from_pretrained(vae / "vae").encode(pixels).latent_dist.mode()
    latents = (mode - 0.1159) * 0.3611
    expected = torch.cat([patchify(latents, 2), patchify(F.avg_pool2d(latents, 4), 2)])
    torch.testing.assert_close(family.prepare(family.collate([example])).latents, expected)


def test_encoders_that_do_not_fit_are_named(tmp_path, gemma, vae):
    wrong_size = build_family(f"encoders.vae={{path: {vae / 'vae'}}}", "data.resolutions=[512]")
    with pytest.raises(UserError, match=r"channels=4 and encoders\.vae\.stride=2"):
        wrong_size.load_encoders(CPU, torch.float32)
    with pytest.raises(UserError, match=r"encoders\.text\.path: cannot load"):
        build_family(f"encoders.text.path={tmp_path}")


def test_a_models_own_code_needs_the_recipes_consent(tmp_path, gemma):
    folder = shutil.copytree(gemma, tmp_path / "custom")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "code.py").write_text("raise SystemExit('ran')")
    with pytest.raises(UserError, match="set trust_remote_code"):
        build_family(f"encoders.text.path={folder}")


@pytest.mark.timeout(200)
def test_training_with_both_encoders_on_two_ranks_resumes_exactly(tmp_path, small, encoders):
    overrides = [*small, *encoders, "train={steps: 4, batch_size: 3, micro_batch_tokens: 1}"]
    overrides += ["sample={prompts: [a red picture], size: 16x24}"]
    one = train(tmp_path / "one", *overrides, "encoders.text.cache=0")
    two = train(tmp_path / "two", *overrides, "data.workers=1", ranks=2)
    np.testing.assert_allclose(one.curve(), two.curve(), rtol=1e-4)
    train(tmp_path / "resumed", *overrides, "train.steps=2", ranks=2)
    assert_same_state(train(tmp_path / "resumed", *overrides, ranks=2), two)
    assert Image.open(two.path / "samples/step-00000004.png").height > 240


@pytest.mark.timeout(200)
@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_run_resumes_with_moved_encoders_but_not_with_others(
    tmp_path, small, encoders, gemma, vae, is_recorded
):
    settings, path = [*small, *encoders, "train.steps=2"], tmp_path / "run"
    checkpoint = train(path, *settings, "train.steps=1").checkpoint.path
    if not is_recorded:
        manifest = json.loads((checkpoint / "manifest.json").read_text())
        (checkpoint / "manifest.json").write_text(json.dumps(manifest | {"encoders": None}))
        (checkpoint / "checksums.json").unlink()
    text, codec = shutil.copytree(gemma, tmp_path / "a"), shutil.copytree(vae, tmp_path / "b")
    settings += [f"encoders.text.path={text}", f"encoders.vae.path={codec}"]
    (text / "notes.txt").write_text("mine")
    checked(path, *settings)
    for file, key in [
        (codec / "vae/diffusion_pytorch_model.safetensors", "  encoders.vae: "),
        (text / "model.safetensors", "  encoders.text: "),
        (text / "tokenizer.json", "  the tokenizer of encoders.text: "),
    ]:
        sound = file.read_bytes()
        other = sound.replace(b'"red"', b'"blue"') if file.suffix == ".json" else sound[:-1] + b"1"
        file.write_bytes(other)
        with pytest.raises(UserError, match=key):
            checked(path, *settings)
        if file.suffix == ".json":
            assert key in refused(path, *settings)
        file.write_bytes(sound)
    if is_recorded:
        train(path, *settings)
        (codec / "vae/config.json").write_bytes((codec / "vae/config.json").read_bytes() + b" ")
        with pytest.raises(UserError, match=r"encoders\.vae is not the one"):
            export(path, tmp_path / "out")
