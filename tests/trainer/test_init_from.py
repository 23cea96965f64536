import pytest
import torch
from safetensors.torch import save_file

from tests.commands.check.helpers import refused
from tests.helpers import refusal, train

pytestmark = pytest.mark.timeout(200)
# The one step has a rate of zero, so its checkpoint holds the initial weights.
UNMOVED = ["train.steps=1", "schedule.start=0", "run.seed=5"]


@pytest.mark.parametrize(("ema", "kind"), [(False, "weights"), (True, "ema")])
def test_from_a_run(tmp_path, baseline, small, ema, kind):
    start = f"model={{init_from: {baseline.path}, init_ema: {ema}}}"
    run = train(tmp_path, *small, *UNMOVED, start, "optimizer.part_lr.blocks=0", ranks=2)
    torch.testing.assert_close(run.tensors(), baseline.tensors(kind), rtol=0, atol=0)


def test_differences_are_refused_or_allowed_and_listed(tmp_path, baseline, small):
    weights = baseline.tensors()
    published = weights | {"x_embedder.bias": torch.ones(3), "extra.weight": torch.ones(1)}
    del published["cap_embedder.0.weight"]
    save_file(published, tmp_path / "consolidated.00-of-01.safetensors")
    overrides = [*small, *UNMOVED, f"model.init_from={tmp_path}"]
    listed = [
        "x_embedder.bias: [3] there, [24] in the model",
        "cap_embedder.0.weight: missing",
        "extra.weight: not in the model",
    ]

    message = refusal(tmp_path / "run", *overrides, ranks=2)
    assert all(message.count(line) == 1 for line in listed)
    message = refused(tmp_path / "run", *overrides, "model.init_allow=[x_embedder.*, extra.*]")
    assert [line in message for line in listed] == [False, True, False]

    run = train(tmp_path / "run", *overrides, "model.init_allow=['*']", "deepspeed=zero2", ranks=2)
    assert all(line in run.output for line in listed)
    from_scratch = {"x_embedder.bias": torch.zeros(24), "cap_embedder.0.weight": torch.ones(64)}
    torch.testing.assert_close(run.tensors(), weights | from_scratch, rtol=0, atol=0)


def test_a_folder_without_weights_is_refused(tmp_path, small):
    assert "has no weights" in refused(tmp_path / "run", *small, f"model.init_from={tmp_path}")
