"""An error that leaves the weights sound is preceded by a checkpoint."""

import shutil

import pytest

from tests import faults
from tests.faults import train_with
from tests.helpers import (
    assert_same_state,
    image_bytes,
    read_lines,
    train,
    write_files,
    write_tar,
)
from tests.trainer.test_damage import steps_in

pytestmark = pytest.mark.timeout(250)


ERRORS = [  # the rank, the step, where it fails, and the step that is saved
    (1, 3, "forward", 2),
    (0, 5, "backward", 4),
    (1, 6, "validation", 6),  # in which the EMA is in the weights' place
    (1, 7, "update", 6),  # which leaves the state of no step
    (0, 8, "preview", 8),
]


@pytest.mark.parametrize(
    ("config", "errors"),
    [
        ("zero3", ERRORS[::2]),
        *(pytest.param(c, ERRORS, marks=pytest.mark.slow) for c in ("zero3", "zero2", "zero1")),
    ],
)
def test_errors_on_one_rank_lose_no_step_and_change_no_result(
    tmp_path, small, shards, config, errors
):
    files = {"cut.jpg": image_bytes((200, 200), "JPEG")[:800], "cut.txt": "a"}
    sources = f"[{{path: {shards}, weight: 5}}, {{path: {write_tar(tmp_path / 'a.tar', files)}}}]"
    settings = [*small, f"data.sources={sources}", "data.max_skipped=0.5", f"deepspeed={config}"]
    settings += [f"validation={{sources: [{{path: {shards}, limit: 4}}], every: 6}}"]
    settings += ["train.steps=8", "log.every=100", "sample={prompts: [a], every: 0}"]
    unbroken, path = train(tmp_path / "unbroken", *settings, ranks=2), tmp_path / "run"
    for rank, step, stage, saved in errors:
        status, run = train_with((faults.error_in, rank, step, stage), path, *settings)
        assert status and "a passing fault" in run.output, run.output
        assert steps_in(run)[-1] == saved, run.output
    run = train(path, *settings, ranks=2)
    assert_same_state(run, unbroken)
    for log in ("skipped.jsonl", "validation.jsonl"):
        assert read_lines(path / log) == read_lines(unbroken.path / log) != []
    preview = "samples/step-00000008.png"
    assert (path / preview).read_bytes() == (unbroken.path / preview).read_bytes()


def test_a_dead_worker_and_a_vanished_shard_lose_no_step(tmp_path, baseline, small, shards):
    own, path = shutil.copytree(shards, tmp_path / "shards"), tmp_path / "run"
    settings = [*small, f"data.sources=[{own}]"]
    status, run = train_with(
        (faults.kill_workers_at, 0, 3), path, *settings, "data.workers=2", ranks=1
    )
    assert (status, steps_in(run)) == (2, [3]) and "a loader worker was ended" in run.output
    assert "Traceback" not in run.output
    status, run = train_with((faults.move_at, 6, own, tmp_path / "away"), path, *settings, ranks=1)
    assert (status, steps_in(run)) == (2, [3, 6]) and "Traceback" not in run.output
    (tmp_path / "away").rename(own)
    assert_same_state(run := train(path, *settings), baseline)
    assert list(run.curve()) == list(baseline.curve())


def test_a_slow_write_is_not_stuck_but_one_that_hangs_is(tmp_path, small):
    settings = [*small, "train.steps=1", "run={stuck_minutes: 0.1, silent_seconds: 4}"]
    status, run = train_with((faults.slow_disk, 1, 0.035), tmp_path / "slow", *settings)
    assert (status, steps_in(run)) == (0, [1]), run.output
    files = [file.stat().st_mtime for file in run.checkpoint.path.iterdir()]
    assert max(files) - min(files) > 6, "the write should outlast the limit"
    status, run = train_with((faults.slow_disk, 1, 1000), tmp_path / "hung", *settings)
    assert (status, steps_in(run)) == (1, []) and "stuck for 0.1 minutes" in run.output


def test_a_vanished_folder_is_not_skipped_but_a_deleted_image_is(tmp_path, small):
    files = {f"{n}.png": image_bytes() for n in range(20)} | {f"{n}.txt": "a" for n in range(20)}
    folder, away = write_files(tmp_path / "images", files), tmp_path / "away"
    settings = [*small, f"data.sources=[{folder}]", "train.steps=8"]
    status, run = train_with((faults.move_at, 2, folder, away), tmp_path / "a", *settings, ranks=1)
    assert (status, steps_in(run), run.metrics[-1]["skipped"]) == (2, [2], 0), run.output
    one = away.rename(folder) / "7.png"
    status, run = train_with((faults.move_at, 3, one, away), tmp_path / "a", *settings, ranks=1)
    assert status == 0 and "7.png" in read_lines(run.path / "skipped.jsonl")[0]["reason"]
