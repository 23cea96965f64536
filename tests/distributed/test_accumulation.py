"""Gradients are summed in fp32, however many micro-batches or repeated rows there are."""

import pytest
import torch

from ds_train.distributed import internals as accumulation
from ds_train.nn.rows import take_rows
from tests import faults
from tests.faults import train_with
from tests.helpers import read_lines, train

ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
def test_small_large_and_unused_gradients_reach_their_sums(monkeypatch, device):
    monkeypatch.setattr(accumulation, "_LARGE", 10)
    shapes = [(2, 3), (4, 5), (3,), (7,)]
    *used, unused = [torch.ones(s, device=device).bfloat16().requires_grad_() for s in shapes]
    totals = {each: torch.zeros(each.numel(), device=device) for each in (*used, unused)}
    sums = accumulation.GradientSums(totals)
    for _ in range(300):  # bf16 stops counting at 256
        sum(number * each.sum() for number, each in enumerate(used, start=1)).backward()
        assert used[1].grad is None
        sums.add_the_rest()
    assert [set(total.tolist()) for total in totals.values()] == [{300}, {600}, {900}, {0}]


@pytest.mark.parametrize("device", ["cpu", ON_A_GPU])
@pytest.mark.parametrize("count", [0, 3000, 5000])
def test_a_repeated_rows_gradient_is_rounded_once(device, count):
    table = torch.arange(12.0, device=device).view(3, 4).bfloat16().requires_grad_()
    taken = take_rows(table, torch.ones(count, dtype=torch.long, device=device))
    assert torch.equal(taken, table[1].expand(count, 4))
    taken.backward(torch.full_like(taken, share := torch.tensor(0.01).bfloat16().item()))
    expected = torch.tensor([0, count * share, 0], device=device).bfloat16()
    assert torch.equal(table.grad[:, 0], expected)


@pytest.mark.timeout(200)
@pytest.mark.parametrize("ranks", [1, 2])
def test_by_default_a_long_accumulation_in_bf16_loses_nothing(tmp_path, small, ranks):
    """Each sample goes alone in both, so only the precision of the sum can part them from fp32."""
    settings = [*small, "train={steps: 1, batch_size: 200, micro_batch_tokens: 1}"]
    settings += [
        "data.resolutions=[16]",
        "model={layers: 1, refiner_layers: 0}",
        "optimizer.clip=0",
    ]

    def gradient(name, *own):
        run = train(tmp_path / name, *settings, *own, ranks=ranks)
        return run.tensors("exp_avg")["final_layer.linear.weight"]

    exact = gradient("fp32")
    default = gradient("default", "train.precision=bf16") - exact
    rounded = gradient("rounded", "train={precision: bf16, fp32_reduce: false}") - exact
    assert default.norm() < 3e-3 * exact.norm() < rounded.norm()


@pytest.mark.timeout(200)
def test_a_lone_rank_in_bf16_skips_a_bad_step_and_names_the_parameter(tmp_path, small):
    fault = faults.nan_at, 0, [2], "gradient"
    status, run = train_with(fault, tmp_path, *small, "train={steps: 3, precision: bf16}", ranks=1)
    assert status == 0 and "ZeRO-1" in run.output and "Max_MA" not in run.output, run.output
    (record,) = read_lines(tmp_path / "bad_steps.jsonl")
    assert record["parameters"] == ["final_layer.linear.bias"]
    assert list(run.curve("updates")) == [1, 1, 2]
    assert all(tensor.isfinite().all() for tensor in run.tensors().values())
