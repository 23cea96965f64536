"""Adapters under the real engine."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ds_train.checkpoint.lora import is_adapter
from ds_train.data.loader import load_steps
from ds_train.data.samples import Use, generator_for
from ds_train.distributed.trainable import build_trainable
from ds_train.errors import UserError
from ds_train.nn.lora_dropout import LoraDropout
from ds_train.trainer.step import weighted
from tests.commands.check.helpers import checked, refused
from tests.data.test_augmentation import CPU, png, source
from tests.helpers import (
    assert_same_state,
    build_family,
    build_planner,
    export,
    refusal,
    train,
    write_files,
    zero_config,
)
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


@pytest.mark.parametrize("name", ["lumina", "nanovlm", "llada2", "bagel", "llada_o", "modus"])
def test_a_sample_has_its_own_dropout_and_loss_weight_in_any_micro_batch(
    tmp_path, shards, small, name
):
    own = small if name == "lumina" else settings_of(name, tmp_path, shards)
    own = [each for each in own if not each.startswith("optimizer.part_lr")]
    own += ["lora={rank: 3, dropout: 0.4}", "data.sources.0.loss_weight=3", "train.batch_size=8"]
    own += ["optimizer.part_lr.vision=1e-3"] * (name == "nanovlm")
    family = build_family(*own, recipe=f"{name}/tiny")
    family.load_encoders(CPU, torch.float32)
    model = build_trainable(family, family.recipe.lora)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    planner, up = build_planner(family), [p for n, p in model.named_parameters() if "lora_B" in n]
    plan = next(planner.steps(planner.start))

    def gradients(tokens, rate=0.4, weigh=True):
        (step,) = load_steps(iter([plan]), family, 0, 1, False, tokens)
        total = 0
        for micro in step.micro_batches:
            generators = [generator_for(Use.LORA_DROPOUT, each) for each in micro.entropies]
            dropout = LoraDropout(model, rate, torch.float32)
            with dropout.applied(generators, micro.samples_of_rows, CPU):
                losses = family.losses(model, family.prepare(micro.batch))
            if weigh:
                total += sum(weighted(losses, micro, family.recipe.data).sums.values())
            else:  # each sample is alone
                total += sum(losses.sums.values()) * (3 if micro.sources == [0] else 1)
        return torch.cat([each.flatten() for each in torch.autograd.grad(total, up)])

    together = gradients(10**6)
    assert (together - gradients(1, weigh=False)).norm() < 1e-4 * together.norm()
    assert (together - gradients(10**6, rate=0)).norm() > 0.1 * together.norm()


def test_a_kohya_folder_with_everything_on_is_alike_in_any_layout(tmp_path, small, base):
    rng, files = np.random.default_rng(0), {}
    for name in ("img/3_sks/a", "img/3_sks/b", "img/2_cat/c", "reg/1_dog/d", "reg/1_dog/e"):
        pixels = rng.integers(256, size=(*rng.integers(17, 50, 2), 4), dtype=np.uint8)
        files |= {f"{name}.png": png(pixels), f"{name}.txt": "red, a circle, on white, small"}
    keys = {"trigger": "sks", "shuffle_tags": True, "tag_dropout": 0.3, "prior_loss_weight": 0.5}
    keys |= {"flip": True, "random_crop": True, "upscale": False, "mask": "alpha"}
    own = [*small, source(write_files(tmp_path / "data", files), **keys), "optimizer.eps=1e-5"]
    own += [
        f"model.init_from={base.path}",
        "lora={rank: 3, dropout: 0.3, dora: true, rslora: true}",
    ]
    own += ["lora.targets=['layers.*', '*_refiner.*', x_embedder]"]
    alone = train(tmp_path / "alone", *own)
    other = [
        "train={micro_batch_tokens: 70, activation_checkpointing: selective}",
        "data.workers=1",
    ]
    train(tmp_path / "pair", *own, *other, zero_config(tmp_path), "train.steps=14", ranks=2)
    resumed = train(tmp_path / "pair", *own, "train.activation_checkpointing=true")
    assert len(alone.curve()) == 20
    np.testing.assert_allclose(resumed.curve(), alone.curve(), rtol=1e-4)


def test_checkpoints_leave_a_pinned_base_on_the_hub(tmp_path, hub, small, base):
    published = export(base.path, tmp_path / "published", ema=False)
    commit, path = hub.push("me/lumina", published), tmp_path / "run"
    own = [*small, *LORA, "model.init_from=me/lumina"]
    assert "a base of" not in checked(path, *own).disk
    kept = hub.train(
        tmp_path / "kept", *own, "train.steps=2", "checkpoint.keep_base=true", recipe="lumina/tiny"
    )
    hub.train(path, *own, "train.steps=1", recipe="lumina/tiny")
    hub.push("me/lumina", export(base.path, tmp_path / "later", ema=True))
    run = hub.train(path, *own, "train.steps=2", recipe="lumina/tiny")
    assert_same_state(run, kept, kinds=["ema", "exp_avg"])
    stored = {
        name for file in run.checkpoint.path.glob("*.safetensors") for name in load_file(file)
    }
    assert all(map(is_adapter, stored))
    config = export(path, tmp_path / "adapter", adapter=True) / "adapter_config.json"
    assert json.loads(config.read_text())["revision"] == commit
    merged = [
        load_file(export(r.path, tmp_path / f"{r.path.name}.safetensors")) for r in (run, kept)
    ]
    torch.testing.assert_close(*merged, rtol=0, atol=0)

    more = [*own, "train.steps=1", f"model.init_from={path}"]
    continued = hub.train(tmp_path / "continued", *more, recipe="lumina/tiny")
    assert not list(continued.checkpoint.path.glob("base-*"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["nanovlm", "llada2", "bagel", "llada_o", "modus"])
def test_every_family_resumes_from_a_base_on_the_hub(tmp_path, hub, shards, family):
    own, recipe = [*settings_of(family, tmp_path, shards), "train.steps=1"], f"{family}/tiny"
    published = export(train(tmp_path / "base", *own, recipe=recipe).path, tmp_path / "published")
    for file in published.glob("ema.safetensors"):  # a release may leave its fixed tables out
        save_file({n: t for n, t in load_file(file).items() if ".pos_embed" not in n}, file)
    hub.push("me/model", published)
    own += [*LORA, "model.init_from=me/model"]
    kept = ["train.steps=2", "checkpoint.keep_base=true"]
    whole = hub.train(tmp_path / "whole", *own, *kept, recipe=recipe)
    hub.train(tmp_path / "run", *own, recipe=recipe)
    run = hub.train(tmp_path / "run", *own, "train.steps=2", recipe=recipe)
    assert not run.checkpoint.manifest.base
    assert_same_state(run, whole, kinds=["exp_avg"])
