"""A loss or a gradient that is not finite changes nothing, and is traced to its cause."""

import numpy as np
import pytest
import torch

from tests import faults
from tests.faults import train_with
from tests.helpers import Run, assert_same_state, read_lines, train, zero_config

pytestmark = pytest.mark.timeout(200)


@pytest.mark.parametrize(
    ("where", "config", "precision"),
    [
        ("sample", "zero3", "fp32"),
        ("loss", "zero1", "fp32"),
        ("gradient", "zero3_offload", "bf16"),
        ("gradient", "zero2", "bf16"),
    ],
)
def test_the_update_is_skipped_on_every_rank(tmp_path, small, where, config, precision):
    settings = [f"train={{steps: 4, precision: {precision}}}", "checkpoint.every=1"]
    fault, path = (faults.nan_at, 1, [3], where), tmp_path / "run"
    status, run = train_with(fault, path, *small, *settings, zero_config(tmp_path, config))
    assert status == 0, run.output
    before, after = (Run(path / f"checkpoints/step-0000000{step}") for step in (2, 3))
    assert_same_state(before, after)
    assert list(run.curve("updates")) == [1, 2, 2, 3] and run.curve("lr")[2] == run.curve("lr")[3]
    assert np.isfinite(run.curve()[3]) and all(t.isfinite().all() for t in run.tensors().values())

    (record,) = read_lines(path / "bad_steps.jsonl")
    assert (record["step"], record["cause"]) == (3, "gradients" if where == "gradient" else "loss")
    if where == "gradient":
        assert record["parameters"] == ["final_layer.linear.bias"] and len(record["samples"]) == 5
    else:
        assert "x_embedder.weight" in record["parameters"]
        assert len(record["samples"]) == 1 if where == "sample" else len(record["samples"]) < 5


def test_too_many_in_a_row_save_and_stop_the_run(tmp_path, small):
    fault = (faults.nan_at, 0, [2, 4, 5], "sample")
    status, run = train_with(fault, tmp_path, *small, "train.max_bad_steps=2")
    assert status == 2 and "2 steps in a row" in run.output and "Traceback" not in run.output
    progress = run.checkpoint.manifest.progress
    assert (progress.step, progress.updates) == (5, 2)


def test_anomaly_detection_shows_the_operation_and_the_samples(tmp_path, small):
    fault = (faults.nan_at, 0, [2], "gradient")
    status, run = train_with(fault, tmp_path, *small, "train.detect_anomaly=true", ranks=1)
    assert status == 1 and "SqrtBackward" in run.output and "The samples: s0" in run.output


def test_determinism_changes_nothing_on_the_cpu(tmp_path, baseline, small):
    run = train(tmp_path, *small, "train={steps: 4, deterministic: true}")
    assert list(run.curve()) == list(baseline.curve()[:4])


@pytest.mark.gpu
def test_determinism_makes_gpu_runs_repeat(tmp_path, small):
    settings = [*small, "train={steps: 6, deterministic: true, precision: bf16}"]
    ranks = min(torch.cuda.device_count(), 2)
    assert_same_state(*(train(tmp_path / name, *settings, ranks=ranks, gpu=True) for name in "ab"))


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["sample", "gradient"])
def test_a_gpu_skips_the_update_in_bf16(tmp_path, small, where):
    settings = [*small, "train={steps: 4, precision: bf16}", "checkpoint.every=1"]
    fault, ranks = (faults.nan_at, 0, [3], where), min(torch.cuda.device_count(), 2)
    status, run = train_with(fault, tmp_path, *settings, ranks=ranks, gpu=True)
    assert status == 0 and "x CPU" not in run.output, run.output
    assert_same_state(*(Run(tmp_path / f"checkpoints/step-0000000{step}") for step in (2, 3)))
    assert list(run.curve("updates")) == [1, 2, 2, 3] and np.isfinite(run.curve()[3])
