"""Checkpoints survive kills, a full disk and damage, and are made when they are due."""

import shutil

import pytest

from ds_train.errors import UserError
from tests import faults
from tests.commands.check.helpers import refused
from tests.faults import train_with
from tests.helpers import (
    ROOT,
    assert_same_state,
    refusal,
    run_ranks,
    sample,
    train,
    write_image_shards,
)

pytestmark = pytest.mark.timeout(200)


def steps_in(run):
    return [int(path.name[5:]) for path in sorted(run.path.glob("checkpoints/step-*"))]


def test_a_kill_while_saving_and_a_full_disk_harm_no_earlier_checkpoint(tmp_path, small):
    settings = [*small, "train.steps=9", "checkpoint={every: 3, keep: 1}", "log.every=3"]
    unbroken, path = train(tmp_path / "unbroken", *settings, ranks=2), tmp_path / "run"
    status, run = train_with((faults.kill_while_saving, 1, 6), path, *settings)
    assert status and steps_in(run) == [3] and "silent for 3 s" in run.output
    status, run = train_with((faults.full_disk_at, 1, 4), path, *settings)
    assert status == 2 and "File too large" in run.output, run.output
    assert steps_in(run) == [3] and "Traceback" not in run.output
    assert_same_state(train(path, *settings, "checkpoint.background=false", ranks=2), unbroken)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


def test_damaged_checkpoints_are_named_and_the_one_before_is_used(tmp_path, baseline, small):
    run = train(tmp_path, *small, "train.steps=16", "checkpoint.every=4")
    folder = tmp_path / "checkpoints"
    flip_a_bit(folder / "step-00000016/ema-00000.safetensors")
    (folder / "step-00000012/exp_avg-00000.safetensors").unlink()
    (folder / "step-00000008/manifest.json").write_text("{")
    with pytest.raises(UserError, match=r"16/ema-00000\.safetensors is missing or damaged"):
        sample(tmp_path, ["a"], None, tmp_path / "out", None, [])
    assert "missing or damaged" in refusal(tmp_path / "new", *small, f"model.init_from={tmp_path}")

    run = train(tmp_path, *small)
    for name in ("16/ema-00000.safetensors", "12/exp_avg-00000.safetensors", "08/manifest.json"):
        assert f"{name} is missing or damaged" in run.output
    assert len(list(folder.glob("damaged-*"))) == 3 and steps_in(run) == [4, 20]
    assert_same_state(run, baseline)
    assert list(run.curve()) == list(baseline.curve())


def test_a_cut_checkpoint_without_checksums_is_noticed_too(tmp_path):
    path = shutil.copytree(ROOT / "tests/fixtures/v1/run", tmp_path / "run")
    file = path / "checkpoints/step-00000003/exp_avg-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-4])
    sources = f"data.sources=[{ROOT / 'tests/fixtures/v1/shards'}]"
    message = refusal(path, sources, recipe=path / "recipe.yaml")
    assert file.name in message and "No intact checkpoint is left" in message and file.exists()


def test_checkpoints_by_epochs_and_by_minutes(tmp_path, small, shards):
    validating = [f"validation={{sources: [{{path: {shards}, limit: 4}}], every: 3}}"]
    run = train(tmp_path / "a", *small, "train.steps=9", "checkpoint.every_epochs=0.3", *validating)
    assert run.output.count("the best checkpoint so far") == 3  # and yet none is an extra
    assert steps_in(run) == [3, 6, 9]
    run = train(tmp_path / "b", *small, "train.steps=3", "checkpoint.every_minutes=1e-9", ranks=2)
    assert steps_in(run) == [1, 2, 3]


def test_changed_data_is_refused_with_the_difference_or_restarted(tmp_path, small):
    path, other = tmp_path / "run", write_image_shards(tmp_path / "other", [10], prefix="other")
    train(path, *small, "train.steps=3")
    settings = [*small, f"data.sources=[{other}]", "train.steps=5"]
    message = refused(path, *settings)
    assert (
        "50 samples -> other data, of 10 samples" in message and "data.on_change=restart" in message
    )
    assert "starts again" in train(path, *settings, "data.on_change=restart").output
    run = train(path, *settings, "data.on_change=restart", "train.steps=6")
    assert list(run.curve("epoch")) == [0.1, 0.2, 0.3, 0.5, 1, 1.5]
    assert set(run.checkpoint.manifest.adam_steps.values()) == {6}
    assert "on_change" not in refused(path, *settings, "data.on_change=restart", "model.layers=1")


def train_in_own_folder(folder, arguments):
    import os

    from ds_train.train import main
    from ds_train.trainer import run_folder

    run_folder._SECONDS_TO_APPEAR = 0.5
    (own := folder / os.environ["RANK"]).mkdir()
    os.chdir(own)
    main(["--recipe", "lumina/tiny", *arguments])


def test_ranks_that_do_not_share_the_run_folder_are_told_at_the_start(tmp_path, small):
    outcome = run_ranks(2, train_in_own_folder, tmp_path, small)
    assert outcome.status == 2 and "rank 1 on" in outcome.output
    assert "does not share" in outcome.output and "samples in" not in outcome.output


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_without_room_for_a_copy_saves_in_the_foreground(tmp_path, small, rank):
    settings = [*small, "train.steps=4", "checkpoint.every=2"]
    status, run = train_with((faults.short_of_host_memory, rank), tmp_path, *settings)
    assert status == 0 and steps_in(run) == [2, 4], run.output
