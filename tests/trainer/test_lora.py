"""Adapters under the real engine."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ds_train.checkpoint.lora import is_adapter
from ds_train.errors import UserError
from tests.commands.check.helpers import checked, refused
from tests.helpers import assert_same_state, export, refusal, train, zero_config
from tests.trainer.test_damage import flip_a_bit
from tests.trainer.test_survival import settings_of

pytestmark = pytest.mark.timeout(250)
LORA = ["lora={rank: 2, alpha: 6}", "train.activation_checkpointing=true"]


@pytest.fixture(scope="module")
def base(tmp_path_factory, small):
    """Trained a little, because a new Lumina's zeros would stop every adapter's gradient."""
    return train(tmp_path_factory.mktemp("base"), *small, "train.steps=4")


@pytest.fixture(scope="module")
def settings(tmp_path_factory, small, base):
    strict = zero_config(tmp_path_factory.mktemp("zero"))
    own = [f"model.init_from={base.path}", "train.steps=4", "optimizer.eps=1e-5"]
    return [*small, *LORA, strict, *own, "lora.full_parts=[output]", "checkpoint.every=2"]


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, settings):
    return train(tmp_path_factory.mktemp("adapted"), *settings, ranks=2)


def test_only_adapters_and_full_parts_change(base, adapted):
    before, after = base.tensors(), adapted.tensors()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and all(name.startswith("final_layer.") for name in changed)
    adapters = {name for name in after if is_adapter(name)}
    assert adapters == after.keys() - before.keys()
    assert all(after[name].any() for name in adapters)
    assert adapted.tensors("ema").keys() == adapted.tensors("exp_avg").keys() == adapters | changed


def test_checkpoints_share_the_frozen_weights(adapted):
    first, last = sorted(adapted.path.glob("checkpoints/step-*/base-00001.safetensors"))
    assert first.samefile(last)


def test_it_resumes_exactly_and_on_other_ranks(tmp_path, settings, adapted):
    train(tmp_path, *settings, "train.steps=2", ranks=2)
    train(tmp_path, *settings, "train.steps=3", ranks=2)
    run = train(tmp_path, *settings)
    np.testing.assert_array_equal(run.curve()[:3], adapted.curve()[:3])
    assert_same_state(run, adapted, atol=1e-5)


@pytest.mark.parametrize("checkpointing", ["false", "selective"])
def test_adapters_inside_and_outside_the_blocks_are_alike_on_any_ranks(
    tmp_path, settings, checkpointing
):
    own = [*settings, "lora.targets=[x_embedder, 'mlp.*', w1, w2]", "train.micro_batch_tokens=70"]
    alone = train(tmp_path / "alone", *own, "train.activation_checkpointing=false")
    pair = train(
        tmp_path / "pair", *own, f"train.activation_checkpointing={checkpointing}", ranks=2
    )
    assert pair.tensors()["t_embedder.mlp.0.lora_B.weight"].any()
    assert_same_state(alone, pair, atol=1e-5)


def test_a_run_from_adapters_starts_with_them_merged(tmp_path, small, adapted):
    frozen = ["train.steps=1", "optimizer={lr: 1e-12, part_lr: {text: 0}}"]
    weights = train(tmp_path, *small, *frozen, f"model.init_from={adapted.path}").tensors()
    stored, layer = adapted.tensors(), "context_refiner.0.attention.qkv"
    change = 3 * stored[f"{layer}.lora_B.weight"] @ stored[f"{layer}.lora_A.weight"]
    torch.testing.assert_close(weights[f"{layer}.weight"], stored[f"{layer}.weight"] + change)


def test_continued_adapters_belong_on_the_first_model(tmp_path, small, base):
    start = base.path
    for name in ("first", "second"):
        settings = [*small, *LORA, "train.steps=1", f"model.init_from={start}"]
        start = train(tmp_path / name, *settings).path
    config = export(start, tmp_path / "out", adapter=True) / "adapter_config.json"
    assert json.loads(config.read_text())["base_model_name_or_path"] == str(base.checkpoint.path)


def base_named(run, out, *overrides):
    config = export(run, out, *overrides, adapter=True) / "adapter_config.json"
    return json.loads(config.read_text())["base_model_name_or_path"]


def test_adapters_name_their_base_whatever_becomes_of_init_from(tmp_path, small, base):
    first, path = shutil.copytree(base.path, tmp_path / "first"), tmp_path / "run"
    trained_on, other = first / "checkpoints/step-00000004", tmp_path / "other"
    train(path, *small, *LORA, "train.steps=1", f"model.init_from={first}")
    train(first, *small, "train.steps=5")
    train(other, *small, "train.steps=4", "run.seed=1")
    run = train(path, *small, *LORA, "train.steps=2", f"model.init_from={other}")
    assert run.checkpoint.manifest.recipe["model"]["init_from"] == str(trained_on)
    assert base_named(path, tmp_path / "a") == str(trained_on)

    moved = trained_on.rename(tmp_path / "moved")
    assert base_named(path, tmp_path / "b", f"model.init_from={moved}") == str(moved)
    (other / "checkpoints/step-00000004").rename(trained_on)
    assert base_named(path, tmp_path / "c") == str(tmp_path / "c/base")
    written = load_file(tmp_path / "c/base/consolidated.00-of-01.safetensors")
    assert all(written[name].equal(tensor) for name, tensor in base.tensors().items())


@pytest.mark.parametrize(("precision", "ranks"), [("fp32", 2), ("bf16", 1)])
def test_a_damaged_base_is_restored_for_every_checkpoint(tmp_path, settings, precision, ranks):
    own = [*settings, f"train.precision={precision}", "checkpoint.every=1"]
    train(tmp_path, *own, "train.steps=2", ranks=ranks)
    files = sorted(tmp_path.glob(f"checkpoints/step-*/base-0000{ranks - 1}.safetensors"))
    sound = files[0].read_bytes()
    flip_a_bit(files[0])
    assert "has been restored" in train(tmp_path, *own, "train.steps=3", ranks=ranks).output
    assert [file.read_bytes() for file in files] == [sound, sound]
    assert not list(tmp_path.glob("checkpoints/damaged-*"))


def test_adapters_outlive_a_base_that_cannot_be_restored(tmp_path, small, base):
    source, path = shutil.copytree(base.path, tmp_path / "source"), tmp_path / "run"
    own = [*small, *LORA, "train.steps=1", f"model.init_from={source}"]
    before = export(train(path, *own).path, tmp_path / "before", adapter=True)
    (path / "checkpoints/step-00000001/base-00000.safetensors").unlink()
    moved = source.rename(tmp_path / "moved")
    after = export(path, tmp_path / "after", adapter=True)
    name = "adapter_model.safetensors"
    assert (after / name).read_bytes() == (before / name).read_bytes()
    assert "Name a copy of that in model.init_from" in refusal(path, *own, "train.steps=2")
    assert "restored" in train(path, *own, "train.steps=2", f"model.init_from={moved}").output


def test_random_frozen_weights_are_refused(tmp_path, small, base):
    assert "model.init_from" in refused(tmp_path, *small, *LORA)
    wider = [f"model.init_from={base.path}", "model={layers: 3, init_allow: ['layers.2.*']}"]
    with pytest.raises(UserError, match=r"layers\.2.*random.*full_parts=\[blocks\]"):
        checked(tmp_path, *small, *LORA, *wider)


def test_mistakes_are_named(tmp_path, small, base):
    assert "Did you mean 'qkv'" in refused(tmp_path, *small, "lora.targets=[qkw]")
    assert "lora.rank" in refused(base.path, *small, *LORA)


@pytest.mark.parametrize(
    "family",
    [
        "llada2",
        "bagel",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("nanovlm", "llada_o", "modus")),
    ],
)
def test_every_family_adapts_alike_on_any_ranks(tmp_path, shards, family):
    settings = [*settings_of(family, tmp_path, shards), *LORA, "train.steps=3"]
    settings.append("lora.allow_random_base=true")
    recipe = f"{family}/tiny"
    alone = train(
        tmp_path / "alone", *settings, "train.activation_checkpointing=false", recipe=recipe
    )
    pair = train(tmp_path / "pair", *settings, zero_config(tmp_path), ranks=2, recipe=recipe)
    assert_same_state(alone, pair, atol=1e-4)
    assert any(ema.any() for name, ema in pair.tensors("ema").items() if "lora_B" in name)
