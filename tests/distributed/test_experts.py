"""Expert parallelism under the real engine, against one rank."""

import numpy as np
import pytest
import torch

from ds_train.commands.train.preflight import preflight
from ds_train.errors import UserError
from tests.commands.check.helpers import refused
from tests.faults import nan_at, train_with
from tests.helpers import assert_same_state, read_lines, zero_config

pytestmark = pytest.mark.timeout(250)
SPLIT, STEPS, NAN_STEP = "parallel.experts=2", 6, 4
SETTINGS = [
    "data={workers: 0, sources: [{path: 'builtin:sorting', limit: 60, holdout: 0.1}]}",
    # The first step has one sample, and none has four, so some ranks stay idle.
    f"train={{steps: {STEPS}, batch_size: 3, batch_warmup_steps: 2}}",
    "optimizer={clip: 0.3, eps: 1e-5, router_bias_lr: 0.01}",
    "schedule={kind: constant, warmup_steps: 0}",
    "ema.decay=0.8",
    "log.every=1",
    "validation={every: 0, examples: 0}",
    "sample={max_tokens: 4, prompts: ['3141']}",
]
LORA = ["lora={rank: 2, allow_random_base: true, quantize: nf4}", "optimizer.router_bias_lr=0"]
RECOMPUTED = ["train={activation_checkpointing: true, micro_batch_tokens: 1}"]


def trained(path, *overrides, ranks):
    fault = nan_at, 0, [NAN_STEP], "loss"
    status, run = train_with(fault, path, *SETTINGS, *overrides, ranks=ranks, recipe="llada2/tiny")
    assert status == 0, run.output
    return run


def assert_same_run(run, plain):
    assert run.checkpoint.manifest.progress.updates == STEPS - 1
    for key in ("loss", "grad_norm", "expert_load/busiest/01", "expert_load/unused/02"):
        np.testing.assert_allclose(run.curve(key), plain.curve(key), rtol=1e-4)
    assert_same_state(run, plain, atol=2e-5)
    ours, theirs = (read_lines(each.path / "validation.jsonl")[-1] for each in (run, plain))
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
    ours, theirs = (sorted(each.path.glob("samples/*"))[-1].read_text() for each in (run, plain))
    assert ours == theirs


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plain"), ranks=1)


def test_two_ranks_at_stage_2_are_one_rank(tmp_path, plain):
    own = [SPLIT, "deepspeed=zero2", "train.activation_checkpointing=selective"]
    run = trained(tmp_path, *own, ranks=2)
    assert "experts over 2 ranks" in run.output
    assert_same_run(run, plain)


def test_checkpoints_of_four_ranks_move_into_it_and_out_of_it(tmp_path, plain):
    strict = zero_config(tmp_path)
    trained(tmp_path / "run", "train.steps=1", "sample.prompts=[]", ranks=4)
    run = trained(tmp_path / "run", SPLIT, strict, *RECOMPUTED, "train.steps=5", ranks=4)
    slices = run.checkpoint.manifest.slices["layers.1.mlp.experts.down_proj"]
    assert [rank for rank, _, _ in slices] == [0, 2, 1, 3]
    assert_same_run(trained(tmp_path / "run", ranks=1), plain)


def test_with_adapters_on_a_quantized_base(tmp_path):
    alone = trained(tmp_path / "alone", *LORA, ranks=1)
    run = trained(tmp_path / "run", *LORA, *RECOMPUTED, SPLIT, zero_config(tmp_path), ranks=4)
    assert_same_run(run, alone)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("lora", [[], LORA, [*LORA, "lora.quantize=null"]], ids=str)
@pytest.mark.parametrize("config", ["zero2", "zero3", "zero3_offload"])
def test_every_layout_is_one_rank(tmp_path, config, lora, ranks):
    alone = trained(tmp_path / "alone", *lora, ranks=1)
    own = [*lora, *RECOMPUTED, SPLIT, f"deepspeed={config}"]
    assert_same_run(trained(tmp_path / "run", *own, ranks=ranks), alone)


@pytest.mark.slow
def test_compiled_ranks_keep_in_step_with_an_idle_one(tmp_path, plain):
    own = [SPLIT, "train={compile: true, activation_checkpointing: selective}"]
    run = trained(tmp_path, *own, ranks=2)
    assert "goes on eagerly" not in run.output and "full activation checkpointing" in run.output
    assert_same_run(run, plain)


def test_each_update_moves_the_biases_toward_an_even_load(plain):
    biases = plain.tensors()["layers.2.mlp.gate.e_score_correction_bias"] / 0.01
    torch.testing.assert_close(biases, biases.round())
    assert 0 < biases.abs().max() <= STEPS - 1 and (plain.curve("expert_load/busiest/02") > 1).all()


@pytest.mark.parametrize(
    ("recipe", "overrides", "words"),
    [
        ("lumina/tiny", [SPLIT], "lumina has no routed experts"),
        ("lumina/tiny", ["optimizer.router_bias_lr=0.1"], "lumina has no routed experts"),
        ("llada2/lora", ["optimizer.router_bias_lr=0.1"], "LoRA freezes the routers"),
        ("llada2/tiny", [SPLIT, "deepspeed=zero1"], "does not work with stage 1"),
        ("llada2/tiny", [SPLIT, "deepspeed=zero3_hybrid"], "does not work with hybrid sharding"),
        ("llada2/tiny", ["parallel.tensor=2"], "no tensor parallelism, as ZeRO-3"),
        ("llada2/tiny", ["parallel.pp=2"], "no pipeline parallelism"),
        ("llada2/tiny", ["train.context_parallel_size=2"], "no context parallelism"),
        ("llada2/tiny", ["train.ulysses_parallel_size=2"], "no sequence parallelism"),
        ("llada2/tiny", ["train.expert_parallel_size=2"], "Did you mean 'parallel.experts'"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(recipe, overrides, words):
    with pytest.raises(UserError, match=words):
        preflight(recipe, overrides)


@pytest.mark.parametrize(
    ("gpus", "overrides", "words"),
    [
        (6, ["parallel.experts=4"], "must divide the 6 rank(s). Set it to 2, or to auto"),
        (3, ["parallel.experts=3"], "must divide the 8 experts"),
        (2, [SPLIT, "model.dense_layers=3"], "the model has no routed experts"),
    ],
)
def test_groups_must_divide_the_ranks_and_the_experts(tmp_path, gpus, overrides, words):
    assert words in refused(tmp_path, *SETTINGS[:2], *overrides, recipe="llada2/tiny", gpus=gpus)
