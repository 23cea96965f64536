"""Status 0 means that what was asked for was done, and a run's files describe what ran."""

import re
import shlex
import shutil

import pytest
import yaml
from typer.testing import CliRunner

from ds_train.checkpoint.format import Progress, checkpoint_path, oldest_first
from ds_train.cli import app
from ds_train.errors import UserError
from ds_train.families import load_recipe
from ds_train.trainer import disk
from ds_train.trainer.callbacks.checkpointing import Retention
from tests import faults
from tests.commands.check.helpers import checked, refused
from tests.helpers import export, read_lines, refusal, train, write_image_shards
from tests.trainer.test_damage import steps_in

pytestmark = pytest.mark.timeout(200)


def stored_recipe(path):
    return yaml.safe_load((path / "recipe.yaml").read_text())


def test_a_finished_run_refuses_what_would_train_nothing(tmp_path, baseline, small):
    path = shutil.copytree(baseline.path, tmp_path / "run")
    dogs = f"data.sources=[{write_image_shards(tmp_path / 'dogs', [4], 'dog')}]"
    message = refused(path, *small, dogs, "data.on_change=restart")
    assert "would train nothing" in message and "raise train.steps above 20" in message
    for changes, words in [
        ([dogs], "data.on_change=restart and raise train.steps above 20"),
        (["optimizer.lr=0.1"], "optimizer.lr: 0.003 -> 0.1"),
        (["train.steps=10"], "train.steps: 20 -> 10"),
        ([f"model.init_from={baseline.path}"], "model.init_from: unset ->"),
        (["data.sources.0.weight=2"], "data.sources.0.weight"),
        (["model.layers=3"], "holds a different run"),
    ]:
        with pytest.raises(UserError, match=re.escape(words)):
            checked(path, *small, *changes)
    assert stored_recipe(path) == stored_recipe(baseline.path)

    run = train(path, *small, "deepspeed=zero2", "export={}")
    assert "No step was left" in run.output and any(path.glob("exports/*"))
    assert stored_recipe(path)["deepspeed"] == "zero3" and not (path / "changes.jsonl").exists()


def test_each_change_is_recorded_with_the_first_step_that_had_it(tmp_path, small):
    train(tmp_path, *small, "train.steps=2")
    (tmp_path / "STOP").touch()
    train(tmp_path, *small, "train.steps=3", "optimizer.lr=0.5")
    assert stored_recipe(tmp_path)["optimizer"]["lr"] == 3e-3
    train(tmp_path, *small, "train.steps=3", "optimizer.lr=0.1")
    run = train(tmp_path, *small, "train.steps=4", "optimizer.lr=0.1")
    expected = [(3, "train.steps", 2, 3), (3, "optimizer.lr", 3e-3, 0.1), (4, "train.steps", 3, 4)]
    assert [tuple(line.values()) for line in read_lines(tmp_path / "changes.jsonl")] == expected
    assert [tuple(dict(each).values()) for each in run.checkpoint.manifest.changes] == expected


def test_an_export_is_never_that_of_other_weights_and_none_is_lost(tmp_path, small):
    path, settings = tmp_path / "run", [*small, "train.steps=2", "checkpoint.every=1", "export={}"]
    name = "step-00000002-upstream/consolidated.00-of-01.safetensors"
    versions = []
    for step, lr in enumerate((0.1, 0.2, 0.3)):
        if step:  # the last checkpoint goes, and then all of them
            shutil.rmtree(path / ("checkpoints/step-00000002" if step == 1 else "checkpoints"))
        train(path, *settings, f"optimizer.lr={lr}")
        versions.append((path / "exports" / name).read_bytes())
        true = export(path, tmp_path / str(step)) / name.partition("/")[2]
        assert versions[-1] == true.read_bytes()
    assert (path / f"earlier-1/exports/superseded-1-{name}").read_bytes() == versions[0]
    assert (path / f"earlier-1/exports/{name}").read_bytes() == versions[1] != versions[2]
    assert len(read_lines(path / "earlier-1/metrics.jsonl")) == 2
    assert "already" in train(path, *settings, "optimizer.lr=0.3").output


def test_an_earlier_best_outlives_a_change_and_the_last_lines_lead_on(tmp_path, small):
    path = tmp_path / "my run"
    settings = [*small, "data.sources.0.holdout=0.2", "validation.every=1", "checkpoint.keep=1"]
    bests = []
    for steps, change in [
        (2, "log.every=1"),
        (4, "optimizer.lr=1e-2"),
        (6, "validation.weights=raw"),
    ]:
        run = train(path, *settings, f"train.steps={steps}", change)
        bests.append(run.checkpoint.manifest.progress.best.step)
    assert len(set(bests)) == 3 and steps_in(run) == sorted({*bests, 6})

    best, *commands = run.output.splitlines()[-3:]
    assert best.startswith(f"Best checkpoint: {path}/checkpoints/step-{bests[-1]:08d} ")
    for line in commands:
        result = CliRunner().invoke(app, shlex.split(line.partition(": ds-train ")[2]))
        assert result.exit_code == 0 and f"step-{bests[-1]:08d}" in result.output


def test_timed_checkpoints_make_way_unless_the_recipe_asks_for_them(tmp_path):
    for name, overrides, kept in [
        ("default", [], "3678"),
        ("stated", ["checkpoint.every_minutes=30"], "12345678"),
        ("limited", ["checkpoint.keep=3"], "678"),
    ]:
        folder, progress = tmp_path / name, Progress(cursors=())
        retention = Retention(folder, load_recipe("lumina/tiny", overrides).checkpoint, progress)
        for progress.step in range(1, 9):
            if progress.step % 3:
                retention.note_timed()
            checkpoint_path(folder, progress.step).mkdir(parents=True)
            retention.tidy(())
        assert "".join(path.name[-1] for path in oldest_first(folder)) == kept


def test_the_disk_is_totalled_and_too_little_of_it_is_refused(tmp_path, small, monkeypatch):
    settings = [*small, "train.steps=7", "checkpoint.every=2"]
    report, run = checked(tmp_path / "run", *settings), train(tmp_path / "run", *settings)
    files = list(run.path.glob("checkpoints/step-*/*"))
    total = 1000 * float(re.search(r"4 checkpoint.* take ([\d.]+) (kB|MB)", report.disk)[1])
    total *= 1000 if re.search(r"take [\d.]+ MB", report.disk) else 1
    assert total == pytest.approx(sum(file.stat().st_size for file in files), rel=0.15)

    monkeypatch.setattr(disk, "free_bytes", lambda _: 0.8 * total)
    with pytest.raises(UserError, match=r"do not fit.*checkpoint\.keep=2,"):
        checked(tmp_path / "new", *settings)
    checked(tmp_path / "new", *settings, "checkpoint.keep=2")
    endless = [*small, "train.steps=1e12", "checkpoint.every=1"]
    assert "do not fit" in refusal(tmp_path / "new", *endless, ranks=2)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("validation.metric=f1", "there is no 'f1'"),
        ("profile.ranks=[1]", "there is no rank 1"),
        ("train.attention=flash", "flash needs bf16"),
    ],
)
def test_check_refuses_what_training_would(tmp_path, small, override, words):
    with pytest.raises(UserError, match=words):
        checked(tmp_path, *small, override)


def test_a_run_that_learned_nothing_is_no_success(tmp_path, small):
    fault = (faults.nan_at, 0, [1, 2], "loss")
    status, run = faults.train_with(fault, tmp_path, *small, "train.steps=2", ranks=1)
    assert status == 2 and "none of the 2 step(s) changed" in run.output
