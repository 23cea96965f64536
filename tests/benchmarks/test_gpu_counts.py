"""The counts of benchmarks.counts, against the profiler and against sums done by hand."""

import pytest
import torch

from benchmarks.counts.profiled import compare
from benchmarks.counts.tally import META, Tally


def counted(function):
    with Tally() as tally:
        rows = torch.empty(1024, 512, dtype=torch.bfloat16, device=META)
        function(rows)
    return tally.total


@pytest.mark.parametrize(
    "overrides", [[], ["lora.rank=4", "train.activation_checkpointing=true"]], ids=["full", "lora"]
)
def test_the_eager_count_is_the_profilers(overrides):
    ours, profiled = compare("lumina/tiny", ["train.compile=false", *overrides], "cpu")
    assert ours.matmul_flops == profiled.matmul_flops > 0
    assert ours.launches == pytest.approx(profiled.launches, rel=0.01)


def test_views_are_free_and_a_broadcast_row_is_read_once():
    total = counted(lambda rows: rows.T.T + rows[0].expand(1024, -1))
    assert (total.kernels, total.other_bytes) == (1, 2 * (2 * 1024 * 512 + 512))


def test_only_skinny_matmuls_and_addends_are_other_traffic():
    large = counted(lambda rows: rows @ rows[:512])
    assert (large.large_flops, large.other_bytes) == (2 * 1024 * 512 * 512, 0)
    skinny = counted(lambda rows: rows @ rows[:16].T)
    assert (skinny.large_flops, skinny.other_bytes) == (0, 2 * (1024 * 512 + 16 * 512 + 1024 * 16))
    added = counted(lambda rows: torch.addmm(rows, rows, rows[:512]))
    assert (added.kernels, added.other_bytes) == (2, 3 * 2 * 1024 * 512)


@pytest.mark.parametrize(
    ("function", "waits"),
    [
        (lambda rows: rows.sum().item(), 1),
        (lambda rows: rows[0].tolist(), 1),
        (lambda rows: rows[[1, 2]], 1),
        (lambda rows: rows * rows.new_tensor([2.0]), 1),
        (lambda rows: torch.ones(3).to(rows.device), 1),
        (lambda rows: torch.ones(3).to(rows.device, non_blocking=True), 0),
        (lambda rows: rows * 2, 0),
    ],
)
def test_host_waits(function, waits):
    assert counted(function).host_waits == waits
