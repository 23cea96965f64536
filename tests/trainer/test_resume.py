"""A run continues from its last checkpoint."""

import fcntl
import json
import shutil

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.commands.check.helpers import refused
from tests.helpers import (
    Run,
    assert_same_state,
    kill_after_step_3,
    refusal,
    train,
    write_image_shards,
    zero_config,
)

pytestmark = pytest.mark.timeout(200)


def rewind(run, copy, step):
    """A copy of a run as a kill after that step's checkpoint leaves it: its logs run ahead."""
    shutil.copytree(run.path, copy)
    for checkpoint in (copy / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)
    return copy


@pytest.mark.parametrize(
    ("ranks", "config", "settings"),
    [
        (1, "zero3", ["data.workers=2"]),
        (2, "zero3", ["optimizer.part_lr.image=0"]),
        (2, "zero3_offload", ["train.precision=bf16", "optimizer.part_lr.image=0"]),
        (2, "zero3_hybrid", []),
        (2, "zero2", ["optimizer.part_lr.image=0"]),
        (2, "zero1", ["train={precision: bf16, fp32_reduce: true}"]),
    ],
)
def test_resuming_is_bit_exact(tmp_path, small, ranks, config, settings):
    length = ["train.steps=12", "checkpoint.every=7", "schedule.kind=cosine"]
    overrides = [*small, *length, *settings, zero_config(tmp_path, config)]
    unbroken = train(tmp_path / "unbroken", *overrides, ranks=ranks)
    # Previews swap the EMA in and out, which must leave no trace either.
    previews = "sample={every: 2, prompts: [a picture]}"
    resumed = train(rewind(unbroken, tmp_path / "resumed", 7), *overrides, previews, ranks=ranks)
    assert "step 7/" not in resumed.output and "step 8/" in resumed.output
    assert_same_state(resumed, unbroken)
    for name in ("step", "loss", "grad_norm", "lr", "samples", "tokens", "epoch"):
        assert list(resumed.curve(name)) == list(unbroken.curve(name))


def test_fp16_skips_overflows_and_resumes_its_loss_scale(tmp_path, small):
    zero = zero_config(tmp_path, fp16={"initial_scale_power": 22, "hysteresis": 1})
    overrides = [*small, "train={steps: 12, precision: fp16}", "checkpoint.every=2", zero]
    unbroken = train(tmp_path / "unbroken", *overrides, ranks=2)
    first, last = unbroken.metrics[0], unbroken.metrics[-1]
    assert (first["updates"], first["grad_norm"], first["loss_scale"]) == (0, None, 2**21)
    assert unbroken.metrics[1]["lr"] == first["lr"], "a skipped step holds the schedule back"
    assert 0 < last["updates"] < 12
    assert set(unbroken.checkpoint.manifest.adam_steps.values()) == {last["updates"]}
    resumed = train(rewind(unbroken, tmp_path / "resumed", 2), *overrides, ranks=2)
    assert list(resumed.curve("loss_scale")) == list(unbroken.curve("loss_scale"))
    assert_same_state(resumed, unbroken)


def test_resuming_on_other_ranks_and_stages(tmp_path, baseline, small):
    for steps, ranks, config in [
        (5, 2, "zero3"),
        (9, 1, "zero1"),
        (14, 3, "zero2"),
        (20, 2, "zero3"),
    ]:
        run = train(tmp_path, *small, f"train.steps={steps}", f"deepspeed={config}", ranks=ranks)
    assert "changed train.steps: 14 -> 20" in run.output
    np.testing.assert_allclose(run.curve(), baseline.curve(), rtol=1e-4)
    assert_same_state(run, baseline, atol=2e-5)


def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, baseline, small):
    path = tmp_path / "run"
    kill_after_step_3(path, *small, log=tmp_path / "log")
    assert Run(path).checkpoint.manifest.progress.step < 20
    with (path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 19, "lo')
    partial = path / "checkpoints/.step-00000020.partial"
    partial.mkdir()
    (partial / "weights-00007.safetensors").write_text("cut short")

    run = train(path, *small)
    assert_same_state(run, baseline)
    assert list(run.curve("step")) == list(range(1, 21))
    assert not list(path.glob("checkpoints/.*")) and not list(path.rglob("*00007*"))


def test_tensorboard_shows_no_step_twice(tmp_path, small):
    overrides = [*small, "train.steps=6", "checkpoint.every=3"]
    run = train(rewind(train(tmp_path / "a", *overrides), tmp_path / "b", 3), *overrides)
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("loss/total")] == [1, 2, 3, 4, 5, 6]


def test_a_finished_run_is_left_alone(tmp_path, baseline, small):
    run = train(rewind(baseline, tmp_path / "run", 20), *small)
    assert run.metrics == baseline.metrics
    assert "Finished at step 20" in run.output


def test_a_part_can_be_thawed_and_an_ema_added(tmp_path, small):
    frozen = train(tmp_path, *small, "train.steps=3", "optimizer.part_lr.time=0", "ema.decay=null")
    before = frozen.tensors()
    assert not frozen.tensors("ema")
    run = train(tmp_path, *small, "train.steps=4")
    assert run.checkpoint.manifest.adam_steps["time"] == 1
    assert run.checkpoint.manifest.adam_steps["blocks"] == 4
    expected = {name: before[name].lerp(value, 0.2) for name, value in run.tensors().items()}
    torch.testing.assert_close(run.tensors("ema"), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [("model.layers=3", "model.layers: 2 -> 3"), ("run.seed=4", "run.seed: 0 -> 4")],
)
def test_a_different_run_is_refused_and_left_whole(tmp_path, baseline, small, change, message):
    path = rewind(baseline, tmp_path / "run", 20)
    assert message in refused(path, *small, change)
    assert (path / "recipe.yaml").read_text() == (baseline.path / "recipe.yaml").read_text()


def test_moved_shards_resume_but_other_shards_do_not(tmp_path, baseline, small, shards):
    path = rewind(baseline, tmp_path / "run", 20)
    other = write_image_shards(tmp_path / "other", [20, 17, 13], prefix="other")
    assert "other data" in refused(path, *small, f"data.sources=[{{path: {other}}}]")
    moved = shutil.copytree(shards, tmp_path / "moved")
    run = train(path, *small, f"data.sources=[{{path: {moved}}}]", "train.steps=21")
    assert run.metrics[-1]["step"] == 21


def test_damaged_and_newer_checkpoints_are_named(tmp_path, baseline, small):
    path = rewind(baseline, tmp_path / "run", 20)
    checkpoint = path / "checkpoints/step-00000020"
    (checkpoint / "ema-00000.safetensors").write_bytes(b"cut")
    assert "ema-00000.safetensors is missing or damaged" in refusal(path, *small)
    (checkpoint / "manifest.json").write_text(json.dumps({"version": 99}))
    assert "Upgrade ds_train" in refused(path, *small)
    (checkpoint / "manifest.json").write_text("{")
    assert "manifest.json is missing or damaged" in refusal(path, *small)


def test_a_folder_with_someone_elses_files_is_refused(tmp_path, small):
    (tmp_path / "recipe.yaml").write_text("# mine\n")
    assert "would be overwritten" in refused(tmp_path, *small)
    assert (tmp_path / "recipe.yaml").read_text() == "# mine\n"


def test_two_jobs_cannot_share_a_folder(tmp_path, small):
    (tmp_path / "run").mkdir()
    with (tmp_path / "run/.lock").open("w") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        assert "another job is training" in refusal(tmp_path / "run", *small, ranks=2)


def test_only_the_latest_checkpoints_are_kept_on_request(tmp_path, small):
    run = train(tmp_path, *small, "train.steps=5", "checkpoint={every: 2, keep: 2}", ranks=2)
    kept = sorted(path.name for path in (run.path / "checkpoints").iterdir())
    assert kept == ["step-00000004", "step-00000005"]
