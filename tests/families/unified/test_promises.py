"""The layout changes nothing, a resume is exact, and ranks with other modalities do not hang."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ds_train.data.binpack import bin_pack
from ds_train.errors import UserError
from ds_train.trainer.step import lr_factor
from tests.families.unified.helpers import SMALL, small_teacher, small_vae, write_mixture
from tests.helpers import (
    Run,
    assert_same_state,
    build_family,
    build_planner,
    kill_after_step_3,
    sample,
    train,
    zero_config,
)
from tests.text_helpers import CPU, starting_model

pytestmark = pytest.mark.timeout(250)
PROMPTS = "[a, {text: b, image: builtin:scenes/1, task: edit}, {text: c, image: builtin:scenes/1}]"
ALL_TERMS = ("loss", "grad_norm", "tokens", "loss/text", "loss/flow")


class Setup:
    def __init__(self, name, folder):
        self.recipe = f"{name}/tiny"
        self.overrides = [
            *SMALL,
            write_mixture(folder),
            "images={latents: {max_side: 12, min_side: 8}, vit: {max_side: 18, min_side: 6}}",
            "train={steps: 20, batch_size: 3, precision: fp32}",
            # With the default, Adam would blow up the rounding of gradients that are really zero.
            "optimizer={lr: 3e-3, weight_decay: 0.05, eps: 1e-5, part_lr: {connector: 1e-3}}",
            "schedule={kind: constant, warmup_steps: 3, start: 0.2}",
            "text.reduction=square",
            "ema.decay=0.8",
            "log.every=1",
            f"sample={{max_tokens: 3, steps: 2, prompts: {PROMPTS}}}",
        ]
        if name == "llada_o":  # with all that the other lacks
            small_vae().save_pretrained(folder / "vae")
            teacher = small_teacher(folder / "teacher")
            self.overrides += [
                f"encoders.vae={{path: {folder / 'vae'}, channels: 4, stride: 2}}",
                "model={latents: {patch_size: 2}, vision: {rope: true}}",
                f"alignment={{teacher: {teacher}, layer: 1, repa_weight: 0.5, reg_weight: 0.3}}",
                "text.layout=sft",
            ]
        self.baseline = self.train(folder / "baseline")

    def train(self, path, *overrides, **options):
        return train(path, *self.overrides, *overrides, recipe=self.recipe, **options)

    def family(self, *overrides):
        return build_family(*self.overrides, *overrides, recipe=self.recipe)

    def assert_plain_pytorch_agrees(self, run, *overrides):
        """The same run without DeepSpeed, a loader or packing: one sample at a time."""
        family = self.family(*overrides)
        family.load_encoders(CPU, torch.float32)
        recipe, model, planner = family.recipe, starting_model(family), build_planner(family)
        groups = [
            {"params": [parameter], "peak": peak}
            for name, parameter in model.named_parameters()
            if (peak := parameter.requires_grad * recipe.optimizer.peak_lr(family.part_of(name)))
        ]
        settings = recipe.optimizer.model_dump(include={"betas", "eps", "weight_decay"})
        optimizer, losses = torch.optim.AdamW(groups, **settings), []
        for plan in itertools.islice(planner.steps(planner.start), recipe.train.steps):
            counts, sums = Counter(), Counter()
            for visit in plan.visits:
                counts.update(family.counts(batch := family.collate([family.encode(visit.read())])))
                sums.update(family.losses(model, family.prepare(batch)).sums)
            if not plan.visits:
                losses.append(np.nan)
                continue
            weights = family.loss_weights(counts)
            loss = sum(weights[term] * sums[term] / (counts[term] or 1) for term in sums)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_([g["params"][0] for g in groups], recipe.optimizer.clip)
            factor = lr_factor(recipe.schedule, np.isfinite(losses).sum(), recipe.train.steps)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * float(factor)
            optimizer.step()
            losses.append(loss.item())
        np.testing.assert_allclose(run.curve(), losses, rtol=1e-4)
        torch.testing.assert_close(run.tensors(), dict(model.state_dict()), rtol=0, atol=5e-5)


@pytest.fixture(scope="module", params=["bagel", "llada_o"])
def setup(request, tmp_path_factory):
    return Setup(request.param, tmp_path_factory.mktemp(request.param))


def assert_same_curves(run, baseline):
    for name in ALL_TERMS:
        ours, theirs = ([line.get(name, 0) for line in each.metrics] for each in (run, baseline))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_one_rank_matches_plain_pytorch(setup):
    setup.assert_plain_pytorch_agrees(setup.baseline)


def test_the_data_gives_ranks_different_modalities(setup):
    """What the tests below rely on."""
    family = setup.family()
    planner, held = build_planner(family), set()
    for plan in itertools.islice(planner.steps(planner.start), 20):
        for (dealt,) in bin_pack(plan.costs, 3, 10**6):
            batch = family.collate([family.encode(plan.visits[i].read()) for i in dealt])
            sizes = len(batch.weights), len(batch.patches.places), len(batch.images.t)
            held.add(tuple(map(bool, sizes)))
    assert held == {(1, 0, 0), (1, 1, 0), (0, 0, 1), (0, 1, 1)}


@pytest.mark.parametrize(
    ("ranks", "config", "layout"),
    [
        pytest.param(3, "zero3", "train.activation_checkpointing=false", marks=pytest.mark.slow),
        (2, "zero3", "train={micro_batch_tokens: 1, activation_checkpointing: true}"),
        pytest.param(2, "zero2", "data.workers=1", marks=pytest.mark.slow),
    ],
)
def test_layout_changes_nothing(tmp_path, setup, ranks, config, layout):
    run = setup.train(tmp_path / "run", zero_config(tmp_path, config), layout, ranks=ranks)
    assert_same_curves(run, setup.baseline)
    assert_same_state(run, setup.baseline, atol=5e-5)
    # One rank generates and answers while the other edits.
    ours, theirs = (each.path / "samples/step-00000020.txt" for each in (run, setup.baseline))
    assert ours.read_bytes() == theirs.read_bytes()
    grids = (np.asarray(Image.open(each.with_suffix(".png")), float) for each in (ours, theirs))
    np.testing.assert_allclose(*grids, atol=1)


@pytest.mark.parametrize(
    ("ranks", "config", "recomputes", "frozen"),
    [
        (2, "zero3", True, "understanding"),
        (3, "zero3", False, "language"),
        (2, "zero1", True, "vit"),
    ],
)
def test_frozen_parts_and_idle_ranks(tmp_path, setup, ranks, config, recomputes, frozen):
    overrides = [
        f"optimizer={{freeze: [{frozen}], part_lr: null}}",
        "optimizer.part_lr={latents: 1e-2}",
        f"train={{steps: 8, batch_size: {ranks - 1}, activation_checkpointing: {recomputes}}}",
        "sample.prompts=[]",
    ]
    run = setup.train(tmp_path / "run", *overrides, zero_config(tmp_path, config), ranks=ranks)
    setup.assert_plain_pytorch_agrees(run, *overrides)
    with_moments = {setup.family().part_of(name) for name in run.checkpoint.read("exp_avg")}
    assert (
        with_moments - {"alignment", "latents"}
        == {
            "understanding": {"generation", "head"},
            "language": {"vit", "connector"},
            "vit": {"connector", "embeddings", "understanding", "generation", "head"},
        }[frozen]
    )


def test_the_other_layer_kinds_and_a_branch_switched_off(tmp_path, setup):
    overrides = ["train={steps: 6, batch_size: 2}", "sample.prompts=[a]"]
    if setup.recipe == "bagel/tiny":
        overrides += ["model={experts: mlp, generation: false}"]
    else:
        overrides += ["model={experts: dense, understanding: false}"]
    run = setup.train(tmp_path / "run", *overrides, zero_config(tmp_path), ranks=2)
    setup.assert_plain_pytorch_agrees(run, *overrides)
    gone = "vae2llm" if setup.recipe == "bagel/tiny" else "vit_"
    assert not [name for name in run.tensors() if gone in name or "_moe_gen" in name]
    assert " is off" in (run.path / "skipped.jsonl").read_text()


@pytest.mark.slow
def test_a_killed_run_continues_bit_for_bit(tmp_path, setup):
    path = tmp_path / "run"
    kill_after_step_3(path, *setup.overrides, log=tmp_path / "log", recipe=setup.recipe)
    assert Run(path).checkpoint.manifest.progress.step < 20
    run = setup.train(path)
    assert_same_state(run, setup.baseline)
    assert list(run.curve()) == list(setup.baseline.curve())


@pytest.mark.slow
def test_a_run_moves_between_rank_counts(tmp_path, setup):
    setup.train(tmp_path / "run", "train.steps=14", "sample.prompts=[]", ranks=2)
    assert_same_curves(setup.train(tmp_path / "run", ranks=3), setup.baseline)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_bf16_follows_fp32(tmp_path, setup, gpu):
    ranks = min(torch.cuda.device_count(), 2) if gpu else 1
    run = setup.train(tmp_path, "train={steps: 4, precision: bf16}", ranks=ranks, gpu=gpu)
    np.testing.assert_allclose(run.curve(), setup.baseline.curve()[:4], rtol=2e-2)


def test_previews_reach_tensorboard_and_equal_the_sample_command(tmp_path, setup):
    path = setup.baseline.path
    board = EventAccumulator(str(path / "tensorboard")).Reload()
    assert board.Images("samples")[-1].step == board.Tensors("samples/text_summary")[-1].step == 20
    sample(path, [], None, tmp_path, None, [])
    assert sorted(file.name for file in tmp_path.glob("000*")) == [
        "0000.png",
        "0001.png",
        "0002.txt",
    ]
    preview = path / "samples/step-00000020"
    assert preview.with_suffix(".txt").read_text() == (tmp_path / "grid-0000.txt").read_text()
    sheets = (
        Image.open(file) for file in (preview.with_suffix(".png"), tmp_path / "grid-0000.png")
    )
    np.testing.assert_allclose(*(np.asarray(sheet, float) for sheet in sheets), atol=1)


@pytest.mark.parametrize("setup", ["llada_o"], indirect=True)
def test_sampling_needs_the_teacher_for_edits_alone(tmp_path, setup):
    sample(setup.baseline.path, ["a"], None, tmp_path, None, ["alignment.teacher=/gone"])
    sample(setup.baseline.path, ["a"], None, tmp_path, None, ["alignment=null"])
    assert (tmp_path / "0000.png").read_bytes() == (tmp_path / "0001.png").read_bytes()
    with pytest.raises(UserError, match="needs its teacher"):
        sample(setup.baseline.path, [], None, tmp_path, None, ["alignment=null"])
