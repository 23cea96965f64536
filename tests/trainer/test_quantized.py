"""LoRA on a quantized base, under the real engine."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ds_train
from ds_train.checkpoint.lora import is_adapter
from ds_train.commands.inference.model import ModelSpec, load_model
from ds_train.families import FAMILIES
from tests import faults
from tests.commands.check.helpers import checked, refused
from tests.helpers import assert_same_state, export, read_lines, train, zero_config
from tests.trainer.test_damage import flip_a_bit
from tests.trainer.test_survival import settings_of

pytestmark = pytest.mark.timeout(250)
SORTING = [
    "data={workers: 0, sources: [{path: 'builtin:sorting', limit: 60}]}",
    "train={steps: 4, batch_size: 3}",
    "schedule={kind: constant, warmup_steps: 0}",
    "optimizer.eps=1e-5",
    "ema.decay=0.8",
    "log.every=1",
    "validation={every: 0, examples: 0, sources: [{path: 'builtin:sorting', limit: 4}]}",
    "sample.prompts=[]",
]
LORA, RECIPE = "lora={rank: 2, dora: true, dropout: 0.1, quantize: int8}", "llada2/tiny"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base"), *SORTING, "train.steps=1", recipe=RECIPE)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, base):
    settings = [*SORTING, LORA, f"model.init_from={base.path}", "checkpoint.every=2"]
    return train(tmp_path_factory.mktemp("adapted"), *settings, recipe=RECIPE)


def without_links_or_the_source(source):
    def refuse(*_):
        raise OSError("this file system has no links")

    faults._before(type(source), "hardlink_to", refuse)
    faults._during_steps(0, [1], lambda _: shutil.rmtree(source))


def test_two_ranks_resumed_on_one_are_one_rank_though_the_source_goes(tmp_path, base, adapted):
    source, path = shutil.copytree(base.path, tmp_path / "source"), tmp_path / "run"
    own = [*SORTING, LORA, f"model.init_from={source}", zero_config(tmp_path)]
    first = ["train={steps: 2, activation_checkpointing: selective}"]
    fault = without_links_or_the_source, source
    status, run = faults.train_with(fault, path, *own, *first, recipe=RECIPE)
    assert status == 0 and "frozen blocks in int8" in run.output, run.output
    run = train(path, *own, recipe=RECIPE)
    np.testing.assert_allclose(run.curve(), adapted.curve(), rtol=1e-4)
    assert_same_state(run, adapted, atol=1e-5)
    assert not list(path.glob("checkpoints/.*"))


def test_checkpoints_and_merged_exports_have_the_original_weights(tmp_path, base, adapted):
    frozen = {name: each for name, each in adapted.tensors().items() if not is_adapter(name)}
    torch.testing.assert_close(frozen, base.tensors(), rtol=0, atol=0)
    first, last = sorted(adapted.path.glob("checkpoints/step-*/base-00000.safetensors"))
    assert first.samefile(last)
    before, after = (
        load_file(export(run.path, tmp_path / name, ema=False) / "model.safetensors")
        for name, run in (("before", base), ("after", adapted))
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and not any(".experts." in name for name in changed)


def test_a_damaged_base_is_rebuilt_from_the_start(tmp_path, adapted):
    run = type(adapted)(shutil.copytree(adapted.path, tmp_path / "run", symlinks=True))
    for file in run.path.glob("checkpoints/step-*/base-00000.safetensors"):
        flip_a_bit(file)
    export(run.path, tmp_path / "out")
    assert_same_state(run, adapted, kinds=["weights"])


def test_commands_run_it_as_it_trained_and_in_the_bytes_that_check_states(tmp_path, base, adapted):
    (validated,) = read_lines(adapted.path / "validation.jsonl")
    scores = ds_train.evaluate(
        adapted.path, {"path": "builtin:sorting", "limit": 4}, metrics=["loss"]
    )
    assert scores["loss"] == pytest.approx(validated["loss"], rel=1e-6)

    spec = ModelSpec.open(adapted.path, [], ema=False)
    family = spec.open_family()
    cpu, lora = torch.device("cpu"), spec.trained.quantized_lora
    model = load_model(family, spec.weights(family), cpu, torch.float32, lora)
    settings = [*SORTING, LORA, f"model.init_from={base.path}", "train.precision=fp32"]
    stated = dict(item[:2] for item in checked(tmp_path, *settings, recipe=RECIPE).need.items)
    plain = 4 * sum(each.numel() for each in base.tensors().values())
    assert stated["weights"] == sum(each.nbytes for each in model.parameters()) < 0.5 * plain


def test_it_cannot_change_when_a_run_resumes(base, adapted):
    settings = [*SORTING, LORA, f"model.init_from={base.path}", "lora.quantize=nf4"]
    assert "lora.quantize: int8 -> nf4" in refused(adapted.path, *settings, recipe=RECIPE)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "nf4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_alike_on_one_rank_and_two(tmp_path, shards, family, kind):
    own, recipe = [*settings_of(family, tmp_path, shards), "train.steps=3"], f"{family}/tiny"
    start = train(tmp_path / "base", *own, recipe=recipe).path
    own += [f"lora={{rank: 2, quantize: {kind}}}", f"model.init_from={start}"]
    alone = train(tmp_path / "alone", *own, recipe=recipe)
    own += [zero_config(tmp_path), "train.activation_checkpointing=true"]
    pair = train(tmp_path / "pair", *own, recipe=recipe, ranks=2)
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(pair.curve(key), alone.curve(key), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["zero3", "zero3_hybrid", "zero3_offload"])
def test_compiled_blocks_are_the_eager_ones(tmp_path, base, adapted, config):
    own = [*SORTING, LORA, f"model.init_from={base.path}", zero_config(tmp_path, config)]
    own += ["train={compile: true, activation_checkpointing: selective}"]
    run = train(tmp_path / "run", *own, recipe=RECIPE, ranks=2)
    assert "goes on eagerly" not in run.output
    np.testing.assert_allclose(run.curve(), adapted.curve(), rtol=1e-4)


@pytest.mark.slow
def test_a_base_on_the_hub_stays_there(tmp_path, hub, base, adapted):
    hub.push("me/model", export(base.path, tmp_path / "published", ema=False))
    own = [*SORTING, LORA, "model.init_from=me/model"]
    hub.train(tmp_path / "run", *own, "train.steps=2", recipe=RECIPE, ranks=2)
    run = hub.train(tmp_path / "run", *own, recipe=RECIPE)
    assert not run.checkpoint.manifest.base
    np.testing.assert_allclose(run.curve(), adapted.curve(), rtol=1e-4)
