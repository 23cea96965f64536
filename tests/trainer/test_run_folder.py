"""What a run shows and records."""

import logging
import re
import resource

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ds_train.errors import UserError
from ds_train.families import load_recipe
from ds_train.train import main
from ds_train.trainer.callbacks.progress_bar import ProgressBar
from tests.helpers import image_bytes, read_lines, refusal, run_ranks, sample, train, write_tar

pytestmark = pytest.mark.timeout(200)
FIGURES = {
    *("loss/total", "loss/flow", "loss/pooled", "train/grad_norm", "train/lr", "lr/text"),
    *("speed/samples_per_second", "speed/tokens_per_second", "progress/samples", "progress/tokens"),
    *("progress/epoch", "speed/mfu", "speed/peak_memory_gib", "speed/data_wait_seconds"),
}


def test_metrics_and_tensorboard(baseline, small):
    last = baseline.metrics[-1]
    assert (last["step"], last["samples"], last["epoch"]) == (20, 100, 2)
    assert (last["lr"], last["lr/text"]) == (3e-3, 1e-3)
    assert baseline.metrics[0]["lr"] == pytest.approx(0.2 * 3e-3)
    board = EventAccumulator(str(baseline.path / "tensorboard")).Reload()
    assert set(board.Tags()["scalars"]) >= FIGURES
    for tag in FIGURES:
        assert board.Scalars(tag)[-1].value > 0
    np.testing.assert_allclose([e.value for e in board.Scalars("loss/total")], baseline.curve())
    saved = load_recipe(str(baseline.path / "recipe.yaml"))
    assert saved == load_recipe("lumina/tiny", [*small, f"run.dir={baseline.path}"])


def test_time_bins_cover_all_ranks_and_lines_do_not_depend_on_their_spacing(
    tmp_path, baseline, small
):
    run = train(tmp_path, *small, "log.every=8", ranks=2)
    assert list(run.curve("step")) == [8, 16, 20]
    np.testing.assert_allclose(run.curve(), baseline.curve()[[7, 15, 19]], rtol=1e-5)
    bins = {name for line in baseline.metrics[:8] for name in line if "_by_time/" in name}
    assert {name for name in run.metrics[0] if "_by_time/" in name} == bins


@pytest.mark.parametrize("config", ["zero3", "zero2"])
def test_previews_show_the_ema_weights(tmp_path, small, config):
    settings = ["train.steps=8", "sample={every: 4, prompts: [a, b]}", f"deepspeed={config}"]
    run = train(tmp_path / "run", *small, *settings, ranks=2)
    preview = np.asarray(Image.open(run.path / "samples/step-00000008.png"), int)
    distances = []
    for ema in (True, False):
        sample(run.path, [], None, tmp_path / str(ema), ema, [])
        distances.append(np.abs(preview - Image.open(tmp_path / f"{ema}/grid-0000.png")).max())
    assert distances[0] <= 1 and distances[1] > 5
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in board.Images("samples")] == [4, 8]


def test_an_epoch_trains_or_names_every_sample(tmp_path, small, shards):
    files = {"cut.jpg": image_bytes((200, 200), "JPEG")[:800], "cut.txt": "a"}
    files |= {"bare.png": image_bytes(), "latin.png": image_bytes(), "latin.txt": b"caf\xe9"}
    bad = write_tar(tmp_path / "bad.tar", files)
    sources = f"data.sources=[{{path: {shards}}}, {{path: {bad}}}]"
    run = train(tmp_path / "run", *small, sources, "train.epochs=1", "data.workers=2", ranks=2)
    last = run.metrics[-1]
    assert (last["step"], last["samples"], last["skipped"], last["epoch"]) == (11, 50, 3, 1)
    skipped = read_lines(run.path / "skipped.jsonl")
    assert sorted(skip["key"] for skip in skipped) == ["bare", "cut", "latin"]
    assert all(skip["shard"] == str(bad) and skip["reason"] for skip in skipped)
    per_resolution = re.findall(r"px: (\d+) samples in the first epoch", run.output)
    per_bucket = re.findall(r"\dx\d+: (\d+)", run.output)
    assert len(per_resolution) == 2 and len(per_bucket) > 2
    assert sum(map(int, per_resolution)) == sum(map(int, per_bucket)) == 52  # all but "bare"


@pytest.mark.parametrize("files", [{"a.txt": "a"}, {"a.png": image_bytes(), "a.json": "{}"}])
def test_a_run_with_no_usable_sample_is_refused(tmp_path, small, files):
    sources = f"data.sources=[{{path: {write_tar(tmp_path / '0.tar', files)}}}]"
    assert "every sample is skipped" in refusal(tmp_path / "run", *small, sources, ranks=2)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_a_bar_only_on_a_terminal(capsys, monkeypatch, is_terminal):
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.setenv(name, str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    bar = ProgressBar(range(1, 11), 10, is_first_rank=True)
    bar.start()
    bar.advance(1)
    bar.advance(2)
    bar.show({"loss": 0.5, "grad_norm": 1, "lr": 1e-4, "samples_per_second": 3})
    logging.getLogger("ds_train").info("[/bold] :smile:")
    bar.stop()
    output = capsys.readouterr().out
    assert "2/10" in output and "loss 0.5000" in output and " left" in output
    assert "[/bold] :smile:" in output
    assert ("━" in output) == ("\x1b" in output) == is_terminal


def test_a_step_without_samples_changes_nothing(tmp_path, small):
    files = {"good.png": image_bytes(), "good.txt": "a", "bare.png": image_bytes()}
    sources = f"data.sources=[{{path: {write_tar(tmp_path / '0.tar', files)}}}]"
    settings = [sources, "train={epochs: 3, batch_size: 1}", "data.max_skipped=0.5"]
    run = train(tmp_path / "run", *small, *settings, ranks=2)
    assert sum(line["loss"] is None for line in run.metrics) == 3
    assert set(run.checkpoint.manifest.adam_steps.values()) == {3}
    np.testing.assert_allclose(run.curve("lr/blocks"), run.curve("lr"))
    assert "3 step(s) changed no weights" in run.output


def test_sampling_refuses_to_change_the_model(tmp_path, baseline):
    with pytest.raises(UserError, match="the checkpoint decides the model"):
        sample(baseline.path, ["a"], None, tmp_path, None, ["model.layers=1"])


def test_a_step_of_many_micro_batches_needs_few_file_descriptors(tmp_path, small):
    settings = ["train={steps: 1, batch_size: 40, micro_batch_tokens: 1}", "data.workers=1"]
    arguments = ["--recipe", "lumina/tiny", *small, *settings, f"run.dir={tmp_path}"]
    outcome = run_ranks(1, main_with_few_descriptors, arguments)
    assert outcome.status == 0, outcome.output


def main_with_few_descriptors(arguments):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    main(arguments)
