"""The layout changes nothing, a resume is exact, and ranks with different data do not hang."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ds_train.data.binpack import bin_pack
from ds_train.trainer.step import lr_factor
from tests.helpers import (
    Run,
    assert_same_state,
    build_family,
    build_planner,
    kill_after_step_3,
    read_lines,
    refusal,
    sample,
    train,
    zero_config,
)
from tests.text_helpers import source, starting_model, write_conversations

pytestmark = pytest.mark.timeout(250)

SETTINGS = {
    "nanovlm": [
        "model.vision={width: 8, layers: 1, heads: 2, mlp_width: 8, patch_size: 2, tile_size: 8}",
        "model.language={width: 16, layers: 2, heads: 2, kv_heads: 1, mlp_width: 16}",
        "images.max_side=24",
        "optimizer.part_lr={vision: 1e-3, projector: 5e-3}",
    ],
    "llada2": [
        "model={width: 16, layers: 2, heads: 2, kv_heads: 1, head_dim: 8, mlp_width: 16}",
        "model={experts: 64, expert_width: 8, expert_groups: 4, groups_per_token: 2}",
        "diffusion={confidence: 2, fill_blocks: 1}",
    ],
}


class Setup:
    def __init__(self, name, folder):
        self.recipe = f"{name}/tiny"
        self.table = write_conversations(folder / "data", 45, with_images=name == "nanovlm")
        self.overrides = [
            *SETTINGS[name],
            source(self.table, holdout=0.15),
            "data.workers=0",
            "train={steps: 20, batch_size: 3, precision: fp32}",
            # With the default, Adam would blow up the rounding of gradients that are really zero.
            "optimizer={lr: 3e-3, weight_decay: 0.05, eps: 1e-6}",
            "schedule={kind: constant, warmup_steps: 3, start: 0.2}",
            "ema.decay=0.8",
            "log.every=1",
            "validation={every: 10, examples: 2}",
            "sample={max_tokens: 5, prompts: [abc]}",
        ]
        self.baseline = self.train(folder / "baseline")

    def train(self, path, *overrides, **options):
        return train(path, *self.overrides, *overrides, recipe=self.recipe, **options)

    def family(self, *overrides):
        return build_family(*self.overrides, *overrides, recipe=self.recipe)

    def assert_plain_pytorch_agrees(self, run, *overrides):
        """The same run without DeepSpeed, a loader or packing: one sample at a time."""
        family = self.family(*overrides)
        recipe, model, planner = family.recipe, starting_model(family), build_planner(family)
        peaks = {
            p: recipe.optimizer.peak_lr(family.part_of(n)) for n, p in model.named_parameters()
        }
        trained = [parameter for parameter, peak in peaks.items() if peak]
        optimizer = torch.optim.AdamW(
            [{"params": [parameter], "peak": peaks[parameter]} for parameter in trained],
            **recipe.optimizer.model_dump(include={"betas", "eps", "weight_decay"}),
        )
        losses, updates = [], 0
        for plan in itertools.islice(planner.steps(planner.start), recipe.train.steps):
            batches = [family.collate([family.encode(visit.read())]) for visit in plan.visits]
            if not (num_targets := sum(len(batch.pack.targets) for batch in batches)):
                losses.append(np.nan)
                continue
            sums = [family.losses(model, family.prepare(batch)).sums for batch in batches]
            weighted = (
                v * (2 if k == "confidence" else 1) for each in sums for k, v in each.items()
            )
            model.zero_grad()
            (loss := sum(weighted) / num_targets).backward()
            torch.nn.utils.clip_grad_norm_(trained, recipe.optimizer.clip)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * lr_factor(
                    recipe.schedule, updates, recipe.train.steps
                )
            optimizer.step()
            losses.append(loss.item())
            updates += 1
        np.testing.assert_allclose(run.curve(), losses, rtol=1e-4)
        stored = run.tensors()
        expected = {name: value for name, value in model.state_dict().items() if name in stored}
        torch.testing.assert_close(stored, expected, rtol=0, atol=5e-5)


@pytest.fixture(scope="module", params=SETTINGS)
def setup(request, tmp_path_factory):
    return Setup(request.param, tmp_path_factory.mktemp(request.param))


def validation_losses(run):
    return [line["loss"] for line in read_lines(run.path / "validation.jsonl")]


def test_one_rank_matches_plain_pytorch(setup):
    curve = setup.baseline.curve("loss/text" if setup.recipe == "nanovlm/tiny" else "loss/answer")
    assert curve[-5:].mean() < 0.95 * curve[:5].mean()
    setup.assert_plain_pytorch_agrees(setup.baseline)


def test_the_data_gives_two_ranks_different_work(setup):
    """What the tests below rely on: images on one rank, unequal tiles, or idle experts."""
    family = setup.family()
    planner = build_planner(family)
    plans = list(itertools.islice(planner.steps(planner.start), 20))
    if setup.recipe == "nanovlm/tiny":
        tiles = [
            sorted(
                sum(plan.costs[i].tiles for i in batch)
                for (batch,) in bin_pack(plan.costs, 2, 10**6)
            )
            for plan in plans
        ]
        assert any(0 == few < many for few, many in tiles)
        assert any(0 < few < many for few, many in tiles)
    else:
        model, batch = (
            starting_model(family),
            family.collate([family.encode(plans[0].visits[0].read())]),
        )
        family.losses(model, batch).sums["answer"].backward()
        assert 0 < model.layers[1].mlp.experts.down_proj.grad.flatten(1).any(dim=1).sum() < 64


@pytest.mark.parametrize(
    ("ranks", "config", "layout"),
    [
        pytest.param(2, "zero3", "train.activation_checkpointing=false", marks=pytest.mark.slow),
        (2, "zero3", "train={micro_batch_tokens: 1, activation_checkpointing: true}"),
        (2, "zero2", "train={micro_batch_tokens: 150, micro_batch_tiles: 4}"),
        pytest.param(1, "zero3_offload", "data.workers=2", marks=pytest.mark.slow),
    ],
)
def test_layout_changes_nothing(tmp_path, setup, ranks, config, layout):
    run = setup.train(tmp_path / "run", zero_config(tmp_path, config), layout, ranks=ranks)
    for name in ("loss", "grad_norm", "source/talk/loss", "tokens"):
        np.testing.assert_allclose(run.curve(name), setup.baseline.curve(name), rtol=1e-4)
    assert validation_losses(run) == pytest.approx(validation_losses(setup.baseline), rel=1e-4)
    assert_same_state(run, setup.baseline, atol=5e-5)
    for name in ("samples/validation-00000020.txt", "samples/step-00000020.txt"):
        assert (run.path / name).read_bytes() == (setup.baseline.path / name).read_bytes()


@pytest.mark.parametrize("config", ["zero3", "zero1"])
def test_frozen_parts_an_idle_rank_and_steps_with_no_supervised_token(tmp_path, setup, config):
    if setup.recipe == "nanovlm/tiny":
        table = shutil.copytree(setup.table.parent, tmp_path / "data") / setup.table.name
        unlabelled = json.dumps({"input_ids": [1, 2], "labels": [-100, -100]}) + "\n"
        table.write_text(table.read_text() + unlabelled * 30)
        overrides = [
            source(table),
            f"optimizer.part_lr={{{'vision' if '3' in config else 'language'}: 0}}",
        ]
    else:
        overrides = ["diffusion.noise=[0, 0.15]", "optimizer.part_lr={embeddings: 0, router: 0}"]
    overrides.append("train={steps: 12, batch_size: 1, activation_checkpointing: true}")
    overrides.append("data.max_skipped=0.5")
    run = setup.train(tmp_path / "run", *overrides, zero_config(tmp_path, config), ranks=2)
    assert 0 < np.isnan(run.curve()).sum() == 12 - run.metrics[-1]["updates"] < 12
    setup.assert_plain_pytorch_agrees(run, *overrides)


def test_validation_without_an_ema_under_hybrid_sharding(tmp_path, setup):
    config = zero_config(tmp_path, zero_optimization={"zero_hpz_partition_size": 2})
    overrides = ["train.steps=4", "validation={every: 2, examples: 1}", "ema.decay=null", config]
    run = setup.train(tmp_path / "run", *overrides, ranks=4)
    np.testing.assert_allclose(run.curve(), setup.baseline.curve()[:4], rtol=1e-4)


def test_a_killed_run_continues_bit_for_bit(tmp_path, setup):
    path = tmp_path / "run"
    kill_after_step_3(path, *setup.overrides, log=tmp_path / "log", recipe=setup.recipe)
    assert Run(path).checkpoint.manifest.progress.step < 20
    run = setup.train(path)
    assert_same_state(run, setup.baseline)
    assert list(run.curve()) == list(setup.baseline.curve())
    assert validation_losses(run) == validation_losses(setup.baseline)


@pytest.mark.slow
def test_a_run_moves_between_rank_counts_and_stages(tmp_path, setup):
    setup.train(tmp_path / "run", "train.steps=7", ranks=2)
    run = setup.train(tmp_path / "run", zero_config(tmp_path, "zero2"), ranks=3)
    np.testing.assert_allclose(run.curve(), setup.baseline.curve(), rtol=1e-4)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_bf16_follows_fp32(tmp_path, setup, gpu):
    ranks = min(torch.cuda.device_count(), 2) if gpu else 2
    run = setup.train(tmp_path, "train={steps: 5, precision: bf16}", ranks=ranks, gpu=gpu)
    np.testing.assert_allclose(run.curve(), setup.baseline.curve()[:5], rtol=1e-2)
    stored = run.checkpoint.read("weights").values()
    assert {chunk.load().dtype for tensor in stored for chunk in tensor.chunks} == {torch.float32}


def test_a_preview_that_cannot_be_made_is_refused_at_the_start(tmp_path, setup):
    overrides = [*setup.overrides, f"sample.prompts=[{'a' * 5000}]"]
    assert "more than chat.max_tokens" in refusal(tmp_path / "run", *overrides, recipe=setup.recipe)
    assert not (tmp_path / "run").exists()


def test_answers_reach_tensorboard_and_the_sample_command(tmp_path, setup):
    path = setup.baseline.path
    board = EventAccumulator(str(path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("validation/loss")] == [10, 20]
    text = board.Tensors("validation/answers/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert text.count("    Expected: ") == text.count("    Model: ") == 2
    sample(path, ["abc"], None, tmp_path, None, [])
    preview = (path / "samples/step-00000020.txt").read_text()
    assert preview == f"abc\n{(tmp_path / '0000.txt').read_text()}\n\n"
