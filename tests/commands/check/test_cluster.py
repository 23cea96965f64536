"""What `check` says of many GPUs, against the real engine on a simulated cluster."""

import shlex
import subprocess
import sys

import pytest

from ds_train.distributed.layout.hardware import Links
from ds_train.distributed.layout.speed import in_time
from tests.commands.check.helpers import Page, checked, refused
from tests.helpers import ROOT

# LLaDA2-mini's layers, but few, and samples of one length.
MODEL = ["model={size: mini, layers: 2}", "diffusion.fill=full", "chat.max_tokens=256"]
DATA = ["data.sources=[{path: 'builtin:sorting', limit: 200}]", "sample.prompts=[]"]
RUN = ["train={steps: 2, batch_size: 16, activation_checkpointing: true}", "checkpoint.every=0"]


@pytest.fixture(autouse=True)
def any_disk(monkeypatch):
    monkeypatch.setattr("ds_train.trainer.disk.free_bytes", lambda _: 1e15)


def planned(folder, *overrides, **hardware):
    return checked(folder, *MODEL, *DATA, *RUN, *overrides, recipe="llada2/tiny", **hardware)


def test_the_recommended_layout_is_faster_when_it_is_followed(tmp_path, capsys):
    report = planned(tmp_path, "train.micro_batch_tokens=256", gpus=8)
    better, text = report.cluster.better, capsys.readouterr().out
    assert "parallel.experts=8" in better.remedy.overrides and "times as fast" in text
    for shown in (text, Page(tmp_path).text()):
        assert shlex.join(better.remedy.overrides) in shown and "a model, not a meas" in shown
    followed = planned(tmp_path, *better.remedy.overrides, gpus=8).cluster
    assert followed.speed.seconds == better.speed.seconds < report.cluster.speed.seconds
    assert followed.better is None and followed.speed.sent["exchanged"]


def test_expert_groups_are_weighed_against_the_best_layout_without(tmp_path, monkeypatch):
    monkeypatch.setattr("ds_train.commands.check.cluster.recommend", lambda *_: None)
    own = ["deepspeed=auto", "train.micro_batch_tokens=auto"]
    plain, auto = (planned(tmp_path, *own, f"parallel.experts={n}", gpus=8) for n in (1, "auto"))
    ours, theirs = auto.cluster.speed.seconds, plain.cluster.speed.seconds
    assert theirs >= 1.1 * ours
    assert f"to take {in_time(ours)}, against {in_time(theirs)}" in "".join(auto.reasons)


def test_idle_gpus_slow_links_and_a_full_host_are_no_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("ds_train.commands.check.cluster.recommend", lambda *_: None)
    quick, slow = (planned(tmp_path, gpus=64, links=Links(network=speed)) for speed in (50, 5))
    assert any("48 of the 64 GPUs get no sample" in line for line in quick.findings)
    # The weights stay gathered: 2 bytes each once, and 4 for each gradient.
    share = quick.need.meta_model.count(True) * 63 / 64
    assert quick.cluster.speed.sent == pytest.approx({"gathered": 2 * share, "reduced": 4 * share})
    assert slow.cluster.speed.sent == quick.cluster.speed.sent
    assert slow.cluster.speed.waiting == pytest.approx(10 * quick.cluster.speed.waiting)

    report = planned(tmp_path, "deepspeed=zero3_offload", gpus=8, host_gib=16)
    assert report.need.fits and "but not the host's memory" in report.verdict
    (remedy,) = report.remedies
    assert remedy.need.fits_host and remedy.need.gpus.hosts > 1


@pytest.mark.parametrize(
    ("recipe", "overrides", "frozen"),
    [
        ("llada2/qlora", ["model.layers=2"], 1_505_765_888),
        ("bagel/qlora", ["data.sources=[{path: 'builtin:edits', limit: 4}]"], None),
    ],
)
def test_known_sizes_stand_in_for_a_hub_that_has_nothing(tmp_path, hub, recipe, overrides, frozen):
    small = [] if frozen else ["model={language: {layers: 1}, vision: {layers: 2}}"]
    settings = [*overrides, *small, "train={steps: 1, activation_checkpointing: true}"]
    report = checked(tmp_path, *settings, "train.batch_size=1", recipe=recipe, gib=24)
    assert "The Hub did not give" in report.findings[0] and not report.need.gaps
    assert report.need.meta_model.count(False) == pytest.approx(frozen or 1.62e9, rel=0.02)
    assert "me/mine" in refused(tmp_path, *settings, "model.init_from=me/mine", recipe=recipe)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["llada2/mini", "--gpus=64", "deepspeed=zero3", "parallel.experts=8"],
        ["llada2/mini", "--gpus=64", "deepspeed=zero2", "parallel.experts=8"],
        ["llada2/mini", "--gpus=16", "deepspeed=zero3_hybrid", "parallel.experts=1"],
        ["llada2/dpo", "--gpus=16", "deepspeed=zero3", "parallel.experts=1"],
        ["llada2/dpo", "--gpus=16", "deepspeed=zero3", "parallel.experts=1", "lora=null"],
    ],
    ids=" ".join,
)
def test_bytes_and_memory_are_within_a_tenth_of_the_engines(arguments):
    fixed = "train={activation_checkpointing: true, micro_batch_tokens: 2048}"
    command = [sys.executable, "-m", "benchmarks.cluster", *arguments, fixed]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "The largest error" in done.stdout, done.stdout + done.stderr
