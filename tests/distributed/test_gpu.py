import numpy as np
import pytest
import torch

from tests.helpers import train

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]


@pytest.mark.parametrize(
    ("precision", "config", "tolerance"),
    [
        ("fp32", "zero3", 1e-4),
        ("tf32", "zero1", 5e-3),
        ("bf16", "zero3", 3e-2),
        ("bf16", "zero3_offload", 3e-2),
        ("fp16", "zero2", 3e-2),
    ],
)
def test_gpus_follow_the_cpu_through_a_resume(
    tmp_path, baseline, small, precision, config, tolerance
):
    overrides = [*small, f"train.precision={precision}", f"deepspeed={config}", "data.workers=2"]
    overrides += ["train.activation_checkpointing=true", "sample.prompts=[a picture]"]
    ranks = min(torch.cuda.device_count(), 2)
    train(tmp_path, *overrides, "train.steps=4", ranks=ranks, gpu=True)
    run = train(tmp_path, *overrides, "train.steps=8", ranks=ranks, gpu=True)
    assert "x CPU" not in run.output
    np.testing.assert_allclose(run.curve(), baseline.curve()[:8], rtol=tolerance)


def test_experts_over_two_gpus_follow_one(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    own = ["train={steps: 6, precision: fp32, activation_checkpointing: true}", "log.every=1"]
    alone, pair = (
        train(
            tmp_path / str(n),
            *own,
            f"parallel.experts={n}",
            recipe="llada2/tiny",
            ranks=n,
            gpu=True,
        )
        for n in (1, 2)
    )
    np.testing.assert_allclose(pair.curve(), alone.curve(), rtol=1e-4)
