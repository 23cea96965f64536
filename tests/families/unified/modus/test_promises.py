"""The layout changes nothing when ranks hold different targets, and neither does validation."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ds_train.data.binpack import bin_pack
from tests.families.unified.helpers import SMALL
from tests.families.unified.modus.helpers import TARGETS
from tests.families.unified.test_promises import Setup
from tests.helpers import (
    Run,
    assert_same_state,
    build_planner,
    image_bytes,
    kill_after_step_3,
    read_lines,
    train,
    zero_config,
)
from tests.text_helpers import write_conversations, write_jsonl

pytestmark = pytest.mark.timeout(250)


class ModusSetup(Setup):
    def __init__(self, folder, scenes):
        listed = [{"path": str(scenes), "target": target, "weight": 1} for target in TARGETS]
        listed.append({"path": str(write_conversations(folder / "talk", 9, with_images=True))})
        held_out = [{"path": str(scenes), "target": target, "limit": 1} for target in TARGETS]
        self.validating = [f"validation.sources={json.dumps(held_out)}", "validation.every=10"]
        self.recipe = "modus/tiny"
        self.overrides = [
            *SMALL,
            f"data.sources={json.dumps(listed)}",
            "images={latents: {max_side: 8, min_side: 8}, vit_condition: {max_side: 12}}",
            "model.modalities.depth={latent_mean: [-0.5, -0.5, -0.5], latent_std: [0.5, 0.5, 0.5]}",
            "flow.normalize=true",
            "text.reweight_coordinates=true",
            "train={steps: 20, batch_size: 3, precision: fp32}",
            # With the default, Adam would blow up the rounding of gradients that are really zero.
            "optimizer={lr: 3e-3, weight_decay: 0.05, eps: 1e-5}",
            "schedule={kind: constant, warmup_steps: 3, start: 0.2}",
            "log.every=1",
            "sample={max_tokens: 5, steps: 2, image_guidance: 2, token_guidance: 2}",
        ]
        self.baseline = self.train(folder / "baseline")


@pytest.fixture(scope="module")
def setup(tmp_path_factory, scenes):
    return ModusSetup(tmp_path_factory.mktemp("modus"), scenes)


def assert_same_losses(run, baseline):
    for ours, theirs in zip(run.metrics, baseline.metrics, strict=True):
        names = [name for name in theirs if name.startswith(("loss", "grad_norm"))]
        assert [ours[name] for name in names] == pytest.approx([theirs[n] for n in names], rel=1e-4)


def test_one_rank_matches_plain_pytorch(setup):
    setup.assert_plain_pytorch_agrees(setup.baseline)
    logged = {name for line in setup.baseline.metrics for name in line}
    assert {f"loss/{name}" for name in (*TARGETS[:-1], "text")} <= logged
    assert {name.split("/")[1] for name in logged if "by_time" in name} == {"depth", "seg", "rgb"}


def test_ranks_hold_different_targets_and_steps_lack_modalities(setup):
    """What the tests below rely on."""
    planner = build_planner(setup.family())
    for plan in itertools.islice(planner.steps(planner.start), 20):
        held = [plan.costs[number].group for ((number,),) in bin_pack(plan.costs, 3, 10**6)]
        assert len(set(held)) == 3
    assert not any({"loss/depth", "loss/rgb"} <= line.keys() for line in setup.baseline.metrics)


@pytest.mark.parametrize(
    ("ranks", "config", "layout"),
    [
        (3, "zero3", "train={micro_batch_tokens: 1, activation_checkpointing: true}"),
        pytest.param(2, "zero2", "data.workers=1", marks=pytest.mark.slow),
    ],
)
def test_layout_changes_nothing(tmp_path, setup, ranks, config, layout):
    run = setup.train(tmp_path / "run", zero_config(tmp_path, config), layout, ranks=ranks)
    assert_same_losses(run, setup.baseline)
    assert_same_state(run, setup.baseline, atol=5e-5)


def test_generating_under_zero_3_leaves_training_bit_identical(tmp_path, setup):
    settings = [zero_config(tmp_path), "train.steps=5"]
    plain = setup.train(tmp_path / "plain", *settings, ranks=2)
    chain = "sample.prompts=[{text: a, targets: [depth, mosaic]}]"
    settings += [*setup.validating, "validation.every=3", chain]
    run = setup.train(tmp_path / "run", *settings, ranks=2)
    assert list(run.curve()) == list(plain.curve())
    assert_same_state(run, plain)
    scored = [name for name in read_lines(run.path / "validation.jsonl")[0] if "generated/" in name]
    assert [name.removeprefix("generated/") for name in scored] == [
        *("depth/image_error", "det/box_iou", "seg/mask_iou", "objects/box_iou"),
        *("mosaic/code_accuracy", "mosaic/cosine", "caption/exact_match", "rgb/image_error"),
        "detect/box_iou",
    ]
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in board.Images("validation/generated/det-2")] == [3, 5]


def test_a_killed_run_continues_bit_for_bit_and_on_more_ranks(tmp_path, setup):
    path = tmp_path / "run"
    kill_after_step_3(path, *setup.overrides, log=tmp_path / "log", recipe=setup.recipe)
    assert Run(path).checkpoint.manifest.progress.step < 15
    assert list(setup.train(path, "train.steps=15").curve()) == list(setup.baseline.curve()[:15])
    assert_same_losses(setup.train(path, ranks=2), setup.baseline)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_bf16_follows_fp32(tmp_path, setup, gpu):
    ranks = min(torch.cuda.device_count(), 2) if gpu else 1
    settings = ["train={steps: 4, precision: bf16}", *setup.validating]
    run = setup.train(tmp_path, *settings, ranks=ranks, gpu=gpu)
    np.testing.assert_allclose(run.curve(), setup.baseline.curve()[:4], rtol=2e-2)


def test_the_command_runs_a_chain(tmp_path, setup):
    (tmp_path / "cat.png").write_bytes(image_bytes())
    command = [sys.executable, "-m", "ds_train", "sample", setup.baseline.path, "--out", "out"]
    command += ["--image", "cat.png", "--target", "depth", "--target", "objects"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=100)
    written = [line["file"] for line in read_lines(tmp_path / "out/prompts.jsonl")]
    assert written == ["0000-depth.png", "0000-objects.txt", "0000-objects-drawn.png"]


def test_two_new_modalities_need_only_yaml(tmp_path, setup):
    rows = []
    for name, heat, sound in (("red", "white", [0, 1, 2]), ("blue", "black", [4, 4, 3])):
        for color in (name, heat):
            (tmp_path / f"{color}.png").write_bytes(image_bytes(color=color))
        rows += [{"image": f"{name}.png", "infrared": f"{heat}.png", "sound": sound}] * 4
    table = write_jsonl(tmp_path / "mine.jsonl", rows)
    (recipe := tmp_path / "mine.yaml").write_text(f"""
extends: modus/tiny
model:
  init_from: {setup.baseline.path}
  latents: {{patch_size: 4}}
  modalities:
    heat: {{kind: image, column: infrared}}
    sound: {{kind: codebook, codes: 5, length: 3}}
data:
  sources: [{{path: {table}, target: heat}}, {{path: {table}, target: sound}}]
  workers: 0
images: {{latents: {{max_side: 8, min_side: 8}}}}
train: {{steps: 30, batch_size: 4}}
optimizer: {{lr: 1e-2}}
schedule: {{warmup_steps: 0}}
ema: {{decay: null}}
validation:
  sources: [{{path: {table}, target: heat}}, {{path: {table}, target: sound}}]
  at_start: true
  generated: 1
sample: {{prompts: [], steps: 1}}
""")
    first, last = read_lines(train(tmp_path / "run", recipe=recipe).path / "validation.jsonl")
    assert last["loss/heat"] < 0.8 * first["loss/heat"]
    assert last["loss/sound"] < 0.5 * first["loss/sound"]
